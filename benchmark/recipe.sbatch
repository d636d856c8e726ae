#!/usr/bin/env bash
# One node for each seed. From the repository root, with the environment active:
#   sbatch --partition YOURS benchmark/recipe.sbatch benchmark/tldr.sh 1b
# A quarter of an hour before the time limit, the stage that is training saves a checkpoint and stops.
# A job that is requeued or submitted again resumes, and the last one to end leaves the report over all seeds.
#SBATCH --job-name=onefile-rlhf
#SBATCH --array=0-3
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=48:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# With B:, Slurm warns this shell and no other process. The recipe's child is `accelerate launch`, whose children train.
# SIGTERM goes straight to those, because a launcher that got it would kill them after 5 or 30 seconds.
stop_training() {
  echo "The time limit is near, so training saves a checkpoint and stops. Submit the job again to resume." >&2
  for launcher in $(pgrep -P "$recipe"); do
    for trainer in $(pgrep -P "$launcher"); do
      kill -TERM "$trainer" || true # it may have just ended
    done
  done
  wait "$recipe" # Slurm kills whatever outlives this shell
  exit 0
}

read -ra seeds <<<"${SEEDS:-44413 55513 66613 77713}" # the four of N+; --array indexes them
seed=${seeds[$SLURM_ARRAY_TASK_ID]}
# In the background, since bash runs no trap while it waits for a command in the foreground.
SEEDS=$seed GPUS=$SLURM_GPUS_ON_NODE bash "$@" &
recipe=$!
trap stop_training USR1
wait "$recipe"
