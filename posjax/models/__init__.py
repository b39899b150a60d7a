"""The models that posjax trains.

Each kind of model combines a Flax network with its settings, its presets (named sets of default
settings) and its training objective. `kind.py` defines that combination, as `ModelKind`.
"""
