"""One file for each `quantization.dtype`, named after it, with a `FORMAT`."""
