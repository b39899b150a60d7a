"""Benchmarks of learned algorithms against the same functions written directly in JAX."""
