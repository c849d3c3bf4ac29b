# A larger model writes sentences, a verifier keeps those that follow the instruction, and a smaller model learns from them.
# The prompts are model-written, and the held-out ones ask for other words.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
inference:
  max_model_len: 256
stages:
  drafts:
    run: generate
    model: {name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct}
    generate: {input: data/sentences.jsonl, n: 4, temperature: 0.7, max_tokens: 32}
  kept:
    run: filter
    filter:
      input: ${stage:drafts}
      rewards: [{function: "rewards.py:uses_both_words"}]
      min_reward: 1
  student:
    run: train
    data: {train: "${stage:kept}"}
    trainer: {lora: {rank: 16}, learning_rate: 5e-4, total_batch_size: 1, max_length: 512}
  gate:
    run: eval
    model: {name_or_path: "${stage:student}"}
    data: {eval: data/sentences_held_out.jsonl}
    eval:
      rewards: [{function: "rewards.py:uses_both_words"}]
      max_tokens: 32
      baseline: ${model.name_or_path}
      require: {rewards.reward: "> baseline"}
