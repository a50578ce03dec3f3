"""The float models. They know nothing of quantization."""
