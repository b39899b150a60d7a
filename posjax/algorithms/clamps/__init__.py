"""Clamped recurrences, which keep a level between limits, as in a battery or a tank.

Their step is a maximum of minima of affine functions.
"""
