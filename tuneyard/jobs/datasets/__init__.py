"""Datasets: getting a file into storage, reading it, and looking at its rows."""
