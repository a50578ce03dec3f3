# Accuracy against bit-width, with one weight scale for each tensor or for each output channel.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      quant.num_bits: 8,6,4,3
      quant.weight.axis: null,0
