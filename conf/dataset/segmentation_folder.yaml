name: segmentation_folder
batch_size: 8
augment: true
num_workers: 2
square: false
ignore_value: 255
binary: false
