name: cifar10
root: data/cifar10
batch_size: 128
augment: true
