# Train an encoder to point at the answer in a text, or to find none.
model:
  name_or_path: distilbert/distilbert-base-cased-distilled-squad
data:
  train: data/questions.jsonl  # 16 model-written rows
  eval: 0.25
trainer:
  learning_rate: 3e-5
  total_batch_size: 6
  max_length: 384
  num_train_epochs: 4
  log_steps: 1
