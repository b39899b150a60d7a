"""Trains models, on any number of devices and hosts.

Start reading at `fit.py`, the entry point. `step.py` defines one training step, and `loop.py` is
the loop that takes the steps, logs them and saves checkpoints.
"""
