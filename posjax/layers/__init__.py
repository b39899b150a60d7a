"""posjax's Flax Linen modules, and the pure functions that they call.

Start with `formula.py`, which has the paper's attention layer and block as plain functions.
`attention.py` and `transformer.py` wrap them in modules. `fast/` computes the same results in less
time and memory.

Throughout, a *node* is one position of the input (a token), x holds the nodes' features, and P
holds their positional encodings, with one row for each node. The *stream* is the x that each block
passes to the next.
"""
