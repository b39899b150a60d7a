"""Recurrences over the semirings (+, x), (max, +) and (max, x).

The state of such a recurrence is a few numbers, which are called registers.
"""
