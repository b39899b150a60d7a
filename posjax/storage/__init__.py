"""What is stored: the config, the folder, checkpoints and results. Knows no task or model."""
