"""Every setting, with its help and limits. Each is a flag, and a keyword of `fit`.

Nothing here imports JAX, so a command can print its help or refuse a flag at once.
"""
