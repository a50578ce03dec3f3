"""Data sets, as loaders of training, validation and test batches. They know nothing of quantization."""
