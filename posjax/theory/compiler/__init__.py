"""From a protocol to the weights of a positional Transformer."""
