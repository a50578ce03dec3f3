# llama.cpp's Q4_0: 4-bit weights with a half-precision scale for each 32.
# The embedding and the last layer are Q8_0.
first_last_bits: 8
target: llama_cpp
weight:
  format: q4_0
activation:
  enabled: false
