#!/usr/bin/env bash
# One node for each seed. From the repository root, with the environment active:
#   sbatch --partition YOURS benchmark/recipe.sbatch benchmark/tldr.sh 1b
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
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

read -ra seeds <<<"${SEEDS:-44413 55513 66613 77713}" # the four of N+; --array indexes them
SEEDS=${seeds[$SLURM_ARRAY_TASK_ID]} GPUS=$SLURM_GPUS_ON_NODE exec bash "$@"
