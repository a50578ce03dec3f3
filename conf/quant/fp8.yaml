# FP8 E4M3, with a weight scale for each output channel.
weight:
  format: fp8_e4m3
activation:
  format: fp8_e4m3
