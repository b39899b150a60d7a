"""Represents and fits piecewise-linear functions.

Such a function is the step (the update rule) of a clamped recurrence, of a dynamic-programming
table and of a path algorithm on graphs.
"""
