# What 2:4 sparsity costs at each bit-width.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      sparsity: none,asp
      quant.num_bits: 8,6,4
