"""Requests and replies as OpenAI writes them, for the API and for batches."""
