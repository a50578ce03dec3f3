"""Real integer models in torch: packed weights, integer kernels, and `convert`."""
