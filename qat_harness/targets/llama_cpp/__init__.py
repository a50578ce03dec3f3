"""GGUF files, and llama.cpp as their runtime."""
