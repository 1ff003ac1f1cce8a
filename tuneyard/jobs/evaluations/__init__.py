"""Evaluations on the server. `training.generation` and `training.evaluation` do the work."""
