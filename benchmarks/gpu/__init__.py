"""Training and decoding on one accelerator beside PyTorch, on random weights. It needs no network and no data."""
