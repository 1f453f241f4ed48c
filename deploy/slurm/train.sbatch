#!/bin/bash
# Submit:   sbatch --nodes=16 --gpus-per-node=8 train.sbatch train.py ARGUMENTS...
# Later:    gpuprof-ctl diagnose --slurm JOBID
#           gpuprof-ctl capture --slurm JOBID --ranks 0,100 --steps 20
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
set -euo pipefail

head_node=${HEAD_NODE:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}

# The job is named after Slurm's id for it.
srun gpuprof-ctl run -- torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head_node:29500" \
    "$@"
