"""Protocols: parallel programs in which machines exchange messages in a fixed pattern.

This package records a protocol as it is written in Python, and runs it in NumPy.
`posjax.theory.compiler` turns a protocol into the weights of a Transformer.
"""
