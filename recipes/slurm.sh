#!/bin/bash
# sbatch recipes/slurm.sh recipes/llama_70b_pod.yaml [KEY=VALUE ...]
# Submit it from a folder that all nodes share. Submitting it again resumes the run.
#SBATCH --job-name=elm
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=12:00:00
# Ten minutes before the limit, the tasks get SIGTERM and save.
#SBATCH --signal=TERM@600

# With a shared cache, one task tokenizes the data and the others read the result.
export ELM_CACHE="$PWD/.cache"
srun elm train "$@"
