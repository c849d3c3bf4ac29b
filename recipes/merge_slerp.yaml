# Move SmolLM2's Instruct version part of the way back to its base, most of all in the middle layers' MLPs.
#   elm merge recipes/merge_slerp.yaml --out runs/merged
#   elm chat runs/merged
merge_method: slerp
base_model: HuggingFaceTB/SmolLM2-135M-Instruct  # t = 0. Its config and tokenizer are kept.
models:
  - model: HuggingFaceTB/SmolLM2-135M            # t = 1
parameters:
  t:
    - filter: mlp
      value: [0.1, 0.5, 0.1]
    - value: 0.2
dtype: bfloat16
