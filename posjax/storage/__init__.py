"""Reads and writes the folders of runs: their configs, checkpoints and results.

This package imports no task or model code.
"""
