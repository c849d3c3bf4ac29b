# LoRA on every linear layer of the blocks.
lora:
  rank: 16
  alpha: 32
