# The labels are fractions, so the model learns a number.
model:
  name_or_path: sentence-transformers/all-MiniLM-L6-v2
data:
  train: data/ratings.jsonl  # 16 model-written rows
  eval: 0.25
trainer:
  trainer_type: classification
  learning_rate: 3e-4
  total_batch_size: 6
  max_length: 256
  num_train_epochs: 15
  log_steps: 1
