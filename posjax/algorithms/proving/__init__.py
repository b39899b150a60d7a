"""What the families' proofs share: verdicts, the solver Z3, and the search for invariants."""
