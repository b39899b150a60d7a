"""Proving an extracted algorithm right, or finding an input on which it is wrong."""
