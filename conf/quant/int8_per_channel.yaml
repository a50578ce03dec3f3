# Static int8, with a weight scale for each output channel.
num_bits: 8
weight:
  axis: 0
