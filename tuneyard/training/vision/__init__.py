"""Showing images to a model. Elsewhere, an image is only a run of tokens with an id of its own."""
