"""The trainer: a plain program that runs one job from a work folder."""
