"""Learning an algorithm from examples, reading it back, and proving it.

A learned algorithm is a wiring that positions alone decide, and one small step that every node
applies. A *family* is one kind of wiring and step, together with the way to learn it, print it, run
it and prove it. Each family has a folder here and a row in `registry.py`, and implements the
interface in `family.py`. `search.py` tries the families, and `judge.py` decides what is exact.
"""
