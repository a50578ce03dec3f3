# 4-bit floats with a power-of-two scale for each 32. The first and the last layer are int8.
first_last_bits: 8
target: layers
weight:
  format: mxfp4
activation:
  format: mxfp4
