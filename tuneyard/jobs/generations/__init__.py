"""What evaluations and batches share on their way to the queue."""
