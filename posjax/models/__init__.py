"""The kinds of model, each with its settings, recipes and network, and the one predictor."""
