name: cifar100
root: data/cifar100
batch_size: 128
augment: true
