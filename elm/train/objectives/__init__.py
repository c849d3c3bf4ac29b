"""One file for each `trainer_type`."""
