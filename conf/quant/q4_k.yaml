# llama.cpp's Q4_K: 4-bit weights with a 6-bit scale and minimum for each 32, in super-blocks of 256.
# The embedding and the last layer are Q8_0.
first_last_bits: 8
target: llama_cpp
weight:
  format: q4_k
activation:
  enabled: false
