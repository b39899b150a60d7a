"""Every setting, with its help and limits. Each is a flag, and a keyword of `fit`.

A field's default is what a stored run that lacks the field means, so it never changes. Better
defaults go into `presets.py`. Nothing here imports JAX, so a command prints its help at once.
"""
