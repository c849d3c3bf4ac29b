# Teach a small chat model to turn a note into a calendar event, quantize it, and gate it against its base. `make demo` runs this.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
inference:
  max_model_len: 256
stages:
  sft:
    run: train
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
  small:
    run: export
    model: {name_or_path: "${stage:sft}"}
    quantization: {dtype: int8}
  events:
    run: eval
    model: {name_or_path: "${stage:small}"}
    data: {eval: data/events_held_out.jsonl}  # They share no template, name or place with the training rows
    eval:
      rewards: [{function: "rewards.py:right_event"}]
      max_tokens: 48
      baseline: ${model.name_or_path}
      require: {rewards.reward: "> baseline"}
  facts:
    run: eval
    model: {name_or_path: "${stage:small}"}
    data: {eval: data/facts.jsonl}  # A model-written quiz, to see that it has not forgotten what the base knew
    eval:
      rewards: [{function: "rewards.py:has_fact"}]
      max_tokens: 24
      baseline: ${model.name_or_path}
      require: {rewards.reward: ">= baseline - 0.2"}
