"""The looped model, for lists of any length."""
