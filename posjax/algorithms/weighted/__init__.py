"""Weighted automata, in which each item selects a matrix that multiplies the state vector."""
