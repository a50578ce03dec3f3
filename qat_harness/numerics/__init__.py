"""The arithmetic of quantization, as functions of tensors."""
