"""Pure array functions. Each folder holds one operation, with its XLA reference and its kernels."""
