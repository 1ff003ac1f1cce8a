"""OpenAI's batches: a file of requests, answered as generation work."""
