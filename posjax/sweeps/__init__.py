"""Many runs: the plans of the paper's experiments, their scores, and the report."""
