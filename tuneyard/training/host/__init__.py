"""A host's process: one loaded base model, and the interactive runs and samples that share it."""
