"""One module for each command. A module's docstring is the first line of the command's help."""
