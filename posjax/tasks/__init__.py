"""What to learn: samplers, exact targets, losses and metrics. Knows no model."""
