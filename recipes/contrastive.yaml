# Tune an embedder for search. The other rows of a batch are negatives too.
model:
  name_or_path: sentence-transformers/all-MiniLM-L6-v2
data:
  train: data/help_pairs.jsonl  # 16 model-written rows. They show the form, and are too few to improve the model
  eval: 0.25
trainer:
  trainer_type: contrastive
  learning_rate: 2e-5
  total_batch_size: 6
  max_length: 256
  num_train_epochs: 4
  log_steps: 1
