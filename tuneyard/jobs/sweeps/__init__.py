"""Sweeps: searches for better settings, whose trials are ordinary jobs."""
