name: image_folder
batch_size: 32
augment: true
num_workers: 2
