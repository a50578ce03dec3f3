# 4-bit floats with an FP8 scale for each 16. The first and the last layer are int8.
first_last_bits: 8
target: layers
weight:
  format: nvfp4
activation:
  format: nvfp4
