# Weights of -1 or 1. They need quantization-aware training.
dtype: binary
