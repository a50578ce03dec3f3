name: fashion_mnist
root: data/fashion_mnist
batch_size: 128
