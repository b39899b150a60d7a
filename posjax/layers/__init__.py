"""Flax Linen modules and the pure functions under them.

Start with `formula.py`, which is the paper's layer and block. `attention.py` and `transformer.py`
are the modules over it, and `fast/` gives the same results in less time and memory.
"""
