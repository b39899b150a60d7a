"""Tasks made from a user's own arrays: reading, splitting and standardising the examples."""
