"""Three suites of algorithmic tasks from the literature on program synthesis.

The looped model learns each task from examples, and `theory.prove` then tries to prove the learned
algorithm correct.
"""
