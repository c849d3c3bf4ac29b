# Reward whole answers of about ten tokens. Each step samples 8 answers to each of 2 prompts.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/brevity.jsonl  # 24 model-written rows
trainer:
  trainer_type: grpo
  rewards:
    - {length: 10}
    - {regex: '[.!]$', weight: 0.5}
  num_generations: 8
  max_completion_length: 32
  total_batch_size: 16
  max_length: 128
  lora: {rank: 16, alpha: 32}
  learning_rate: 3e-4
  scheduler: constant
  max_training_steps: 12
  log_steps: 1
