"""Learns a dynamic program from a function's answers on all prefixes of random sequence pairs."""
