# `schema` holds every key with its default: see docs/configuration.md, or run with `--cfg job`.
defaults:
  - schema
  - _self_
  - quant: int8_per_channel
  - model: resnet8  # after quant, so that a pretrained model's learning rates beat a preset's
  - dataset: fashion_small
  - sparsity: none
  - trainer: default
  - logger: wandb
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

output_dir: outputs/${oc.env:QAT_HARNESS_RUN_NAME,run}

train:
  epochs: 4
  lr: 1.0e-2
  weight_decay: 0.05
  schedule: linear
  warmup: 0.2

sparsity:
  epochs: 1
  lr: 3.0e-3
  weight_decay: 0.05
  schedule: linear
  warmup: 0.1

qat:
  epochs: 1
  lr: 5.0e-4

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${output_dir}
    subdir: .
  callbacks:
    sweep:
      _target_: qat_harness.pipeline.sweep.SweepWatch
  job:
    name: qat-train
    chdir: false
