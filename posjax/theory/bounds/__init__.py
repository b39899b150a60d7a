"""A trained model's norms, capacity and Lipschitz bound."""
