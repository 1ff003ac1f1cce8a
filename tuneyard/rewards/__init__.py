"""Functions that score a model's replies."""
