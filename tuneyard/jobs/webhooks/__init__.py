"""Telling the receivers that a team names about changes in its jobs."""
