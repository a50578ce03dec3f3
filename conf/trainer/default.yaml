accelerator: auto
precision: 32-true
