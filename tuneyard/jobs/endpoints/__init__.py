"""Endpoints: stable names for trained weights, with a history."""
