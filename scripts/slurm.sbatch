#!/usr/bin/env bash
# One rank a GPU under Slurm. From the checkout, after scripts/setup:
#   sbatch --nodes=2 scripts/slurm.sbatch paper output_dir=SHARED/run
# Ten minutes before the time limit the run saves and stops. Submit the same command to continue it.
#SBATCH --job-name=gspo
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@600
#SBATCH --requeue
set -euo pipefail

MASTER_ADDR="${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}"
export MASTER_ADDR MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
export WORLD_SIZE="$SLURM_NTASKS" LOCAL_WORLD_SIZE="$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))"
export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"

# No launcher stands between Slurm and the ranks, so its signal reaches them and they get all the time that is left.
# The default folder is named after the job, so that a requeued job resumes.
srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' rank \
    "${GSPO_TRAIN:-.venv/bin/gspo-train}" "output_dir=runs/slurm-$SLURM_JOB_ID" "$@"
