"""Deciding which job runs where, and acting on it."""
