# Tune a reranker on pairs of a query and a document.
model:
  name_or_path: cross-encoder/ms-marco-MiniLM-L6-v2
data:
  train: data/help_ranked.jsonl  # 24 model-written rows
  eval: 0.25
trainer:
  trainer_type: classification
  learning_rate: 2e-5
  total_batch_size: 6
  max_length: 256
  num_train_epochs: 4
  log_steps: 1
