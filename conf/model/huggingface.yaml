# @package _global_
model:
  source: huggingface

# Gentler than the defaults, which train a small model from scratch.
train:
  lr: 5.0e-5
sparsity:
  lr: 5.0e-5
qat:
  lr: 1.0e-5
