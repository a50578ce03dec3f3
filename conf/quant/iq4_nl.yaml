# llama.cpp's IQ4_NL: 16 uneven levels with a half-precision scale for each 32 weights.
# The embedding and the last layer are Q8_0.
first_last_bits: 8
target: llama_cpp
weight:
  format: iq4_nl
activation:
  enabled: false
