"""A module for each command. Its docstring is the first line of its help."""
