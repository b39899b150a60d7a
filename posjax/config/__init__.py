"""Every setting, with its help and limits. Each is a flag, and a keyword of `fit`.

A stored run that lacks a field gets the field's default, so a default must never change. Improve
the presets in `presets.py` instead. Nothing here imports JAX, so that `--help` is fast.
"""
