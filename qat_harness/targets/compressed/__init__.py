"""The compressed-tensors folders that vLLM and Transformers load."""
