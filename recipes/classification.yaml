# Turn a decoder into a classifier. The labels come from the data.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/reviews.jsonl  # 24 model-written rows
  eval: 0.25
trainer:
  trainer_type: classification
  lora: {rank: 16, alpha: 32}
  learning_rate: 2e-4
  total_batch_size: 6
  num_train_epochs: 6
  log_steps: 1
