"""Whole models for a task: input encoding, P, the network, and the predictor."""
