# QLoRA on one 24 GB card. Check it with `elm plan recipes/llama_8b_qlora_24gb.yaml --devices 1x24GB`.
# For longer sequences, set trainer.offload=[activations].
model:
  name_or_path: meta-llama/Llama-3.1-8B-Instruct  # gated: accept its terms, then `hf auth login`
loader:
  dtype: bf16
quantization:
  dtype: nf4
data:
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
trainer:
  learning_rate: 2e-4
  lora: {rank: 16, alpha: 32}
  max_length: 4096
  total_batch_size: 2
  gradient_accumulation_steps: 8
  warmup_steps: 50
