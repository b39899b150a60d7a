"""Many runs: grids of settings, the paper's experiments among them, and the report on them."""
