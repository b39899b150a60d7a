"""Baselines that are not built from posjax's layers: GPT-2, and the paper's model in PyTorch."""
