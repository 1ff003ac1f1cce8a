"""Scores models on the same rows: for a job's verdict, and for an evaluation."""
