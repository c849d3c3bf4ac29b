"""Merge checkpoints as a mergekit file describes, tensor by tensor, in NumPy."""
