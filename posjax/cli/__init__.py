"""The `posjax` command: it parses flags into settings, and prints the results."""
