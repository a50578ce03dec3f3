name: wandb
mode: offline
