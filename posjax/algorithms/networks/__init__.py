"""Partner networks, in which each node merges its state with one other's. They learn to sort."""
