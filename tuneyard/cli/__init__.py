"""The `tuneyard` command."""
