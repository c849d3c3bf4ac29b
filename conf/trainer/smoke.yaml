# A few short steps, to see that a config runs.
max_training_steps: 3
total_batch_size: 2
log_steps: 1
