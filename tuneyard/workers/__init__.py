"""The processes on a GPU machine."""
