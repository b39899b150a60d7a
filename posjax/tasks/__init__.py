"""Tasks: their samplers, exact targets, losses and metrics. This package imports no model."""
