"""Training. Start at `fit.py`; `step.py` and `loop.py` are the plain trainer."""
