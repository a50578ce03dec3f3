name: text
batch_size: 4
sequence_length: 128
