"""Finite automata, which are learned by state merging."""
