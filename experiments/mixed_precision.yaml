# Weights at 3 bits on average against 3 bits throughout, with no training after calibration.
defaults:
  - override /dataset: fashion_mnist
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      sensitivity.average_bits: null,3
export: []  # so the scores are simulated; export=[onnx] scores the files
train:
  epochs: 6
qat:
  epochs: 0
quant:
  target: layers
  weight:
    num_bits: 3
    calibrator: mse
