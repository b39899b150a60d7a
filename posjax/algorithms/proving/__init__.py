"""Proof code shared by the families: verdicts, a wrapper of Z3, and the search for invariants."""
