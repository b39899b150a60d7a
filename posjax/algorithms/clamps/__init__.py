"""Clamped recurrences, such as a battery or a tank, whose step is a maximum of minima."""
