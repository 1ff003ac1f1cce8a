"""The images of rows: decoding them, and storing each once under its hash."""
