# Int4 weights with a scale for each 32 inputs, and float activations. The first and the last layer stay at 8 bits.
num_bits: 4
first_last_bits: 8
weight:
  block_size: 32
  narrow_range: false
  calibrator: mse
activation:
  enabled: false
