"""Products with plain or packed weights. `products.py` chooses between XLA and the kernels."""
