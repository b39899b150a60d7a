"""The models that answer mixed-type prompts."""
