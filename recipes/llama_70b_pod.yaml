# Full fine-tuning on 64 H100s, started by recipes/slurm.sh. Check it first with `elm plan ... --devices 64xH100`.
model:
  name_or_path: meta-llama/Llama-3.3-70B-Instruct  # gated: accept its terms, then `hf auth login`
loader:
  dtype: bf16
sharding:
  axis_dims: [1, -1, 1, 4, 1]  # tp stays within a node
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
trainer:
  learning_rate: 5e-6
  max_length: 4096
  total_batch_size: 32
  gradient_accumulation_steps: 4
  warmup_steps: 50
  save_steps: 100
