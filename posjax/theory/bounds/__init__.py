"""Bounds for a trained model: its generalisation (from weight norms) and its Lipschitz constant."""
