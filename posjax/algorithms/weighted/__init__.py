"""Weighted automata: the state is linear, and each item picks its matrix."""
