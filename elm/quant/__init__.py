"""Block quantization: the formats, and weights packed in them."""
