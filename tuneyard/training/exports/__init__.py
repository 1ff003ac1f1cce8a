"""Turns checkpoints into an adapter or a whole model that others can load, and checks that they can."""
