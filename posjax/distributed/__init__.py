"""Training on several devices and hosts, and stopping cleanly on a signal."""
