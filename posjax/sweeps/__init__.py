"""Many runs: the paper's experiments and users' own grids, their scores, and the report."""
