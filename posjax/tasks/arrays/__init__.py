"""A user's own examples: reading them, splitting them, and bringing them to unit size."""
