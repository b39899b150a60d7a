"""SOAP, and the optimiser and schedule of a recipe, as plain Optax transformations."""
