name: mnist
root: data/mnist
batch_size: 128
