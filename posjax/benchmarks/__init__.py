"""What the code costs: timings here, and compilation for accelerators that are not here."""
