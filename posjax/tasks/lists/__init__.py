"""Tasks that are functions of a list of numbers, including the paper's five."""
