"""Flax Linen modules and the pure functions under them."""
