# Int8 weights. Each activation's range is taken from the batch at hand.
num_bits: 8
weight:
  axis: 0
activation:
  dynamic: true
  symmetric: false
