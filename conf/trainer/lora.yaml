# LoRA on every linear layer of the blocks, at a rate that suits it.
learning_rate: 2e-4
lora:
  rank: 16
  alpha: 32
