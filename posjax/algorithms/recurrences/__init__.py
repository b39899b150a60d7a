"""Recurrences on a few registers, over the semirings (+, x), (max, +) and (max, x)."""
