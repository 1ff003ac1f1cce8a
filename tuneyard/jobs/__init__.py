"""The domain: datasets, jobs, attempts, checkpoints, storage and the fleet."""
