"""Parallel protocols: writing them, and running them in NumPy."""
