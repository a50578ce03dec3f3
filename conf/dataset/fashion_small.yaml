name: fashion_small
batch_size: 64
