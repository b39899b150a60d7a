"""From a trained model's weights to an algorithm."""
