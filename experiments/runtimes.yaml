# One float model, calibrated for each CPU runtime and scored there. It needs the openvino and executorch extras.
qat:
  epochs: 0
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      quant.target: onnxruntime,openvino,executorch
