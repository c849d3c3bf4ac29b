# Weights of -1, 0 or 1. They need quantization-aware training.
dtype: ternary
