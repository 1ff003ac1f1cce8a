"""GGUF exports: converting the model, and checking the file in llama.cpp."""
