# Prefer short answers, with no reference model.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/brevity.jsonl  # 24 model-written rows
  eval: 0.25
trainer:
  trainer_type: orpo
  beta: 0.1
  lora: {rank: 16, alpha: 32}
  learning_rate: 2e-4
  total_batch_size: 6
  num_train_epochs: 3
  log_steps: 1
