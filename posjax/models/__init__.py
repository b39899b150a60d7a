"""The kinds of model. Each pairs a Flax network with its settings, presets and objective."""
