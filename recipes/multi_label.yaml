# Each label is a list, so the classifier learns to name every topic that applies.
model:
  name_or_path: sentence-transformers/all-MiniLM-L6-v2
data:
  train: data/topics.jsonl  # 16 model-written rows
  eval: 0.25
trainer:
  trainer_type: classification
  learning_rate: 3e-4
  total_batch_size: 6
  max_length: 256
  num_train_epochs: 15
  log_steps: 1
