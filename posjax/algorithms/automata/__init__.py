"""Finite automata, learned by querying the task (L*) or by state merging on fixed examples."""
