"""Algorithms that fill a table, as a dynamic program does.

Each cell is computed from a fixed set of neighbouring cells, by a maximum of minima of affine
functions. `pairs/` has the dynamic programs on two sequences, such as edit distance, and
`quantiles/` has the running quantiles of one list.
"""
