# Static int8, with one scale for each weight. Training simulates the folded BatchNorm.
num_bits: 8
weight:
  axis: null
