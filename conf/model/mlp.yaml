source: builtin
name: mlp
