"""Flags to config, and printing. The only place that defines flags."""
