# What GPTQ and block-wise training add at 3-bit weights, with no QAT.
quant:
  weight:
    num_bits: 3
qat:
  epochs: 0
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      calibration.gptq: false,true
      calibration.blockwise: 0,100
