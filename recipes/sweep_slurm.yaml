# Six LoRA runs as a Slurm job array, one GPU each. It needs the `sweeps` extra, and a working directory that the
# nodes share.
#   elm train recipes/sweep_slurm.yaml -m data.train=chats.jsonl hydra.launcher.partition=YOUR_PARTITION
defaults:
  - trainer: lora
  - override hydra/launcher: submitit_slurm

model:
  name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train: chats.jsonl
  eval: 0.05

trainer:
  save_steps: 100

hydra:
  sweeper:
    params:
      trainer.learning_rate: 1e-4,3e-4,1e-3
      trainer.lora.rank: 8,32
  launcher:
    gpus_per_node: 1
    cpus_per_task: 8
    mem_gb: 32
    timeout_min: 240
    array_parallelism: 4
    # A job that runs out of time is queued again, and resumes from its checkpoint.
    max_num_timeout: 3
