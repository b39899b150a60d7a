"""Partner networks, in which each node merges its state with one partner's.

They can learn to sort.
"""
