# llama.cpp's types side by side, each with GPTQ. Give it text: dataset.root=FILE
defaults:
  - override /model: huggingface
  - override /dataset: text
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
  gptq: true
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      quant: q8_0,q4_0,iq4_nl,q4_k
