"""Code shared by the families whose algorithms are scans.

A *scan* is a loop that carries a small state along the list, as `jax.lax.scan` does. Each number in
the state is called a *register*. An item's *map* is the function from the state before that item to
the state after it. If maps can be stored and composed compactly, for example as matrices, the scan
also has a *parallel form*, which composes them with `jax.lax.associative_scan`.
"""
