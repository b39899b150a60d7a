"""Calls a task's function on chosen lists, to find out how the answer depends on one item."""
