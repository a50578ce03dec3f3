# Int8 with 2:4 on full Fashion-MNIST. Sparse fine-tuning repeats the float recipe, as ASP prescribes.
defaults:
  - override /dataset: fashion_mnist
  - override /sparsity: asp
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
export: []  # so the scores are simulated; export=[onnx] scores the files
train:
  epochs: 6
sparsity:
  epochs: ${train.epochs}
  lr: ${train.lr}
  warmup: ${train.warmup}
quant:
  target: layers
