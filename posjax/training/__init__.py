"""`fit`: the step and the loop."""
