"""Turns a user's arguments into a run that is ready to train."""
