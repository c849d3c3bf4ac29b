# Teach an encoder to tag words. The tags come from the data.
model:
  name_or_path: sentence-transformers/all-MiniLM-L6-v2
  task: token-classification
data:
  train: data/entities.jsonl  # 16 model-written rows
  eval: 0.25
trainer:
  learning_rate: 3e-4
  total_batch_size: 6
  max_length: 256
  num_train_epochs: 15
  log_steps: 1
