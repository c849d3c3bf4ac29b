# Full fine-tuning on one 80 GB GPU. Check another card with `elm plan recipes/llama_1b_one_gpu.yaml --devices 1xA100-40GB`.
model:
  name_or_path: meta-llama/Llama-3.2-1B-Instruct  # gated: accept its terms, then `hf auth login`
loader:
  dtype: bf16
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
  eval: 0.005
trainer:
  max_length: 2048
  total_batch_size: 8
  gradient_accumulation_steps: 4
  warmup_steps: 50
  evaluation_steps: 500
