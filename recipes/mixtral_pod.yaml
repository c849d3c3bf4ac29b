# Full fine-tuning on 32 H100s, with one expert on each card of a node. Start it with recipes/slurm.sh and --nodes=4.
model:
  name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
loader:
  dtype: bf16
sharding:
  axis_dims: [1, -1, 8, 1, 1]
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
trainer:
  learning_rate: 1e-5
  max_length: 2048
  total_batch_size: 32
  gradient_accumulation_steps: 4
  warmup_steps: 50
  save_steps: 100
