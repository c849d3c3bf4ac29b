# Teach a small chat model to answer like a pirate. `make demo` runs this in a minute or two on two cores.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/pirate.jsonl  # 24 model-written rows
trainer:
  learning_rate: 2e-4
  total_batch_size: 1
  max_length: 256
  num_train_epochs: 3
  log_steps: 3
