"""Merging checkpoints as a mergekit file describes, one tensor at a time, in NumPy."""
