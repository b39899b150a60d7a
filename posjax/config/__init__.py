"""The declarations of all settings, with their help texts and limits.

A setting is both a command-line flag and a keyword of `fit`.

If a stored run lacks a setting, it is loaded with that setting's default, so a default must never
change. To improve what new runs do, edit the presets in `presets.py` instead. Nothing here imports
JAX, so that `--help` is fast.
"""
