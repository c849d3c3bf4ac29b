# LoRA on a mixture of 128 experts, on one node. Check it with `elm plan recipes/qwen3_moe_lora.yaml --devices 8xH100`.
model:
  name_or_path: Qwen/Qwen3-30B-A3B
loader:
  dtype: bf16
sharding:
  axis_dims: [1, -1, 1, 1, 1]
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
trainer:
  learning_rate: 2e-4
  lora: {rank: 16, alpha: 32}
  gradient_checkpointing: true
  max_length: 2048
  total_batch_size: 16
  warmup_steps: 50
