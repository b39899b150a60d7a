"""Learns an algorithm from examples, extracts it from the weights, and proves it correct.

A learned algorithm runs on nodes, such as the positions of a list. It has two parts: a *wiring*,
which says which node reads which and depends only on positions, and one small *step* that every
node applies. A *family* is one kind of wiring and step, together with the code to learn, print, run
and prove algorithms of that kind. `search.py` tries the families in turn, and `judging/judge.py`
decides whether a result is *exact*, meaning that it gives no wrong answer on any test.

To add a family, give it a folder here, implement the interface in `family.py`, and list it in
`registry.py`.
"""
