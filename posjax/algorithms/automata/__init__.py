"""Finite automata, which are learned by queries or by state merging."""
