#!/usr/bin/env bash
# Verifiable rewards with GRPO and RLOO: benchmark/gsm8k.sh PRESET
# 1.5b trains on GSM8K; smoke and cpu train on generated sums. Every setting is ours.
set -euo pipefail
TASK=gsm8k PRESET=${1:-} ALL_STAGES="data grpo rloo report" EVAL_PAIRS=1 EVAL_STEPS=0 SAVE_STEPS=10
case $PRESET in
  1.5b)
    : "${MODEL:=Qwen/Qwen2.5-1.5B-Instruct}" "${EPISODES:=153600}" "${EVAL_ROWS:=1319}" "${MICRO:=8}"
    PROBLEMS=gsm8k BATCH=1024 K=16 RESPONSE_LENGTH=768 LR=1e-6 EVAL_STEPS=25
    ;;
  cpu)
    : "${MODEL:=HuggingFaceTB/SmolLM2-135M-Instruct}" "${EPISODES:=768}" "${EVAL_ROWS:=400}" "${MICRO:=32}"
    PROBLEMS=sums BATCH=32 K=4 RESPONSE_LENGTH=6 LR=7e-6 SAVE_STEPS=0
    ;;
  smoke)
    : "${MODEL:=HuggingFaceTB/SmolLM2-135M-Instruct}" "${EPISODES:=4}" "${EVAL_ROWS:=2}" "${MICRO:=2}"
    PROBLEMS=sums BATCH=4 K=4 RESPONSE_LENGTH=6 LR=7e-6
    ;;
  *) echo "usage: $0 smoke|cpu|1.5b" >&2 && exit 2 ;;
esac
source "$(dirname "$0")/common.sh"

TASK=$PROBLEMS prepare
SHARED=(--model_name_or_path "$MODEL" --dataset_name "$OUT/data" --dataset_eval_split validation
  --max_eval_samples "$EVAL_ROWS" --reward_fn benchmark/gsm8k_rewards.py:accuracy,form --reward_weights 1 0.2
  $(batch $BATCH 1) --total_episodes "$EPISODES" --num_ppo_epochs 1 --kl_coef 0 --cliprange 0.2
  --learning_rate $LR --lr_scheduler_type linear --adam_epsilon 1e-8 --weight_decay 0 --max_grad_norm 1
  --max_prompt_length 512 --response_length $RESPONSE_LENGTH --temperature 1 --log_completions)
for seed in $SEEDS; do
  begin "$seed"
  stage grpo grpo.py "${SHARED[@]}" --loss_type grpo --num_generations $K
  stage rloo rloo.py "${SHARED[@]}" --rloo_k $K --reference_free
done
report --metrics eval/pass@1 eval/pass@$K eval/rewards/form/mean train/objective/scores
