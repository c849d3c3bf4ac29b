# LoRA on a hub data set whose columns have other names. Add `quantization=nf4` on the command line for QLoRA.
model:
  name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
data:
  train: {path: openai/gsm8k, name: main}
  eval: 0.02
  columns: {prompt: question, completion: answer}
trainer:
  lora: {rank: 16, alpha: 32}
  learning_rate: 2e-4
  warmup_steps: 10
  evaluation_steps: 50
