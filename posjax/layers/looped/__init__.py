"""Looped networks, which take inputs of any length.

A looped network applies the same block once for each bit of a node's index, that is, ceil(log2 N)
times for N nodes. A longer input needs more repetitions, but no more parameters.

`wiring.py` defines the steps of the loop, and which node each node reads at each step. `partner.py`
is the network in which a node reads one other node, its partner. `transformer.py` is the network
with several attention heads, and `bitwise.py` is its attention. `scans.py` has the prefix scans.
`pairs.py` is the network for graphs, which repeats its block for each vertex instead.
"""
