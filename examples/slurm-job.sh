#!/bin/bash
# sbatch examples/slurm-job.sh DATA TEACHER RUN
# Distills a gait model on 2 machines of 8 GPUs. All three paths must be on a file system that the machines share.
#SBATCH --job-name=lissom
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes before the time is up, the processes save a checkpoint and stop.
#SBATCH --signal=TERM@120
set -eu
data=$1 teacher=$2 run=$3

# Each task finds its rank, and the host of rank 0, in the variables that srun sets.
if [ -f "$run/recipe.yaml" ]; then
  srun lissom resume "$run"
else
  srun lissom distill gait --recipe gait3d --data "$data" --teacher "$teacher" --out "$run"
fi
