"""A training run on disk: its folder, identity, checkpoints and result, and the migrations of stored runs."""
