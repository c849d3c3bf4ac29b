# Teach a small chat model to turn a note into a calendar event. `make demo` trains this, and scores it with score_demo.py.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    - data/events.jsonl   # 144 rows from model-written templates
    - data/general.jsonl  # 32 model-written rows of ordinary chat. Without them it answers everything in JSON
trainer:
  lora: {rank: 16, alpha: 32}
  learning_rate: 1e-3
  warmup_steps: 3
  total_batch_size: 1
  max_length: 256
  log_steps: 5
