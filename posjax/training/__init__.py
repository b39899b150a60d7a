"""Config, optimisers, the step, the loop, devices, checkpoints and saved runs."""
