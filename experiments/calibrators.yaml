# Each activation calibrator, with no training after calibration.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      quant.num_bits: 8,6,4
      quant.activation.calibrator: max,percentile,mse,entropy

export: []  # so the scores are simulated; export=[onnx] scores the files
qat:
  epochs: 0
