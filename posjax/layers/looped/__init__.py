"""Looped networks, which repeat one block for each bit of a node's index, and so take any length.

`wiring.py` defines the steps of the loop, and which node each node reads at each step. `partner.py`
is the network in which a node reads one other node, its partner. `transformer.py` is the network
with several attention heads, and `bitwise.py` is its attention. `scans.py` has the prefix scans.
`pairs.py` is the network for graphs, which repeats its block for each vertex instead.
"""
