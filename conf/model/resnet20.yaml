source: builtin
name: resnet20
