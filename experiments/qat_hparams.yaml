# An Optuna search for the 4-bit QAT recipe with the best validation accuracy.
defaults:
  - override /hydra/sweeper: search

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 16
    params:
      qat.lr: tag(log, interval(1e-5, 1e-2))
      qat.schedule: choice(cosine, constant)
      quant.activation.calibrator: choice(max, percentile, mse)

export: []  # so the scores are simulated; export=[onnx] scores the files
quant:
  num_bits: 4
