"""Networks that apply one block for each bit of the index, so they take any length."""
