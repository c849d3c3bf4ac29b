# Teach a small vision-language model to read a gauge. Draw the data first: python recipes/draw_gauges.py
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_overrides: {do_image_splitting: false}  # One crop of each image, in place of 17
data:
  train: gauges/train.jsonl
  eval: gauges/test.jsonl
trainer:
  learning_rate: 5e-4
  warmup_steps: 3
  total_batch_size: 1
  max_length: 256
  lora: {rank: 8, alpha: 16}
