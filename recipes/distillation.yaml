# Teach a small model to predict as a larger one does.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher_model:
  name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
  quantization: {dtype: int8}
data:
  train: data/pirate.jsonl  # 24 model-written rows
  eval: 0.25
trainer:
  trainer_type: distillation
  temperature: 2
  learning_rate: 5e-5
  total_batch_size: 1
  max_length: 256
  num_train_epochs: 3
  evaluation_steps: 4
  log_steps: 1
