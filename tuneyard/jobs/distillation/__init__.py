"""Datasets that a teacher writes: a model here, through a batch, or one on another server."""
