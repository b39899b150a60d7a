"""Decides whether a network is exact, by testing it and by trying to refute it."""
