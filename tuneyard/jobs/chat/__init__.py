"""Chats with base models and trained weights, for the OpenAI-compatible API and the playground alike."""
