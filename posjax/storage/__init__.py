"""Reads and writes run folders: configs, checkpoints and results. It imports no task or model."""
