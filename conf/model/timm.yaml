# @package _global_
model:
  source: timm

# Gentler than the defaults, which train a small model from scratch.
train:
  lr: 1.0e-3
sparsity:
  lr: 3.0e-4
qat:
  lr: 3.0e-5
