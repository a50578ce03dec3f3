# @package _global_
# W4A4 with learned ranges. The first and the last layer stay at 8 bits. docs/low-bit.md measures this recipe.
quant:
  num_bits: 4
  first_last_bits: 8
  weight:
    axis: 0
    narrow_range: false
    learn_amax: true
  activation:
    learn_amax: true

qat:
  epochs: 2
  lr: 2.0e-3
  amax_lr: 1.0e-2
