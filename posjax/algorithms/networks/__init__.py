"""Partner networks: looped models in which each node repeatedly reads one other node.

At level l, the list is cut into blocks of 2^(l + 1) nodes, each with a lower and an upper half. A
node merges its state with that of its *partner*, a node in the other half of its block. The
*wiring* is the rule that picks the partner, such as "the last node of the other half". A network
may also have an *inner loop*, which follows each level with steps on ever smaller blocks, as
bitonic sort does. Such networks can learn to sort. The network itself is in
`posjax.layers.looped.partner`.
"""
