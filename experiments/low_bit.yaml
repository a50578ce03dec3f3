# The int8, W4A4 and W2A2 presets on full Fashion-MNIST: the table in docs/low-bit.md.
defaults:
  - override /dataset: fashion_mnist
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      quant: int8_per_channel,int4_per_channel,int2_per_channel
export: []  # so the scores are simulated; export=[onnx] scores the files
train:
  epochs: 6
quant:
  target: layers
