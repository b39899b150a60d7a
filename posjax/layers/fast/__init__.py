"""Faster implementations of the layers. Each is tested against `formula.py`."""
