"""A chat with a model: its messages into a prompt, and the tokens that the model draws back into a message."""
