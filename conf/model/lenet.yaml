source: builtin
name: lenet
