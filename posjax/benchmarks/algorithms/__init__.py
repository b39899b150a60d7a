"""Learned algorithms beside the same functions written by hand in JAX."""
