"""Benchmarks: timings, memory, ahead-of-time compilation for TPUs, and suites of algorithms."""
