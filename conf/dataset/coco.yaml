name: coco
batch_size: 2
augment: true
num_workers: 2
square: false
