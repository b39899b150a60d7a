"""Faster ways to the same results. Each is tested against the plain formula."""
