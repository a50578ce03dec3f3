# What each method adds to a language model in llama.cpp. Give it text: dataset.root=FILE
defaults:
  - override /model: huggingface
  - override /dataset: text
  - override /quant: q4_0
model:
  name: HuggingFaceTB/SmolLM2-135M
dataset:
  root: text.txt
  train_size: 256
  test_size: 32
train:
  epochs: 0
qat:
  epochs: 0
calibration:
  batches: 32
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      calibration.awq: false,true
      calibration.gptq: false,true
      calibration.blockwise: 0,48
