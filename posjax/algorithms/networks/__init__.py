"""Partner networks: looped models in which each node repeatedly reads one other node.

At level l, the list is cut into blocks of 2^(l + 1) nodes, each with a lower and an upper half. A
node merges its state with that of its *partner*, a node in the other half of its block. The
*wiring* says which node that is. Such networks can learn to sort. The network itself is in
`posjax.layers.looped.partner`.
"""
