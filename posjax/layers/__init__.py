"""Flax Linen modules and the pure functions under them.

Start with `formula.py`, which is the paper's attention, and `block.py`, which is its block.
`mixing.py` and `folded.py` give the same results faster, and are tested against them.
"""
