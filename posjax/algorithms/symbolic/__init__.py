"""Loops and expressions in a form that can be run on floats, on fractions or by a solver."""
