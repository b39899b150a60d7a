"""Functions of a list of numbers, the paper's five among them."""
