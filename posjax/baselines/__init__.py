"""Comparisons that are not built from posjax's layers."""
