source: builtin
name: resnet8
