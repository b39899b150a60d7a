"""Learns a table from a function's answers on the prefixes of random pairs."""
