name: text_table
batch_size: 16
text_columns: null
label_column: null
tokenizer: null
