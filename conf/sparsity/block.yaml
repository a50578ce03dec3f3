# Whole blocks of weights, which sparse CPU kernels can skip. block8x1 is the other usual shape.
pattern: block1x4
fraction: 0.5
