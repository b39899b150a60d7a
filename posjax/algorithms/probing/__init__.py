"""Calling a task's function on chosen lists, to find out how one item enters its answer."""
