"""Tasks that give one number for a pair of sequences."""
