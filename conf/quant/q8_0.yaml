# llama.cpp's Q8_0: 8-bit weights with a half-precision scale for each 32.
target: llama_cpp
weight:
  format: q8_0
activation:
  enabled: false
