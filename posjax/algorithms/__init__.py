"""Learns an algorithm from examples, extracts it from the weights, and proves it.

A learned algorithm is a wiring (which node reads which) that depends only on positions, and one
small step that every node applies. A *family* is one kind of wiring and step, together with the way
to learn, print, run and prove it. `search.py` tries the families, and `judge.py` decides whether a
result is exact.

To add a family, give it a folder here, implement the interface in `family.py`, and list it in
`registry.py`.
"""
