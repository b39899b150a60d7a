"""Optax transformations: SOAP, and the optimiser and schedule that a run's settings describe."""
