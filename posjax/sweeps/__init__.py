"""Sweeps, which train a run for each point in a grid of settings, and reports on their results.

The paper's experiments are defined here as such grids.
"""
