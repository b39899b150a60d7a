"""Running statistics, such as a mean or a variance.

Each is a formula whose inputs are the number of items, and either sums over the items or their
central moments.
"""
