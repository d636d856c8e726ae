#!/usr/bin/env bash
# A chat model on UltraFeedback, whose preferences are model-labelled (GPT-4): benchmark/ultrafeedback.sh PRESET
# The model is already instruction-tuned, so it stands in for the SFT stage. Every setting is ours.
set -euo pipefail
TASK=ultrafeedback PRESET=${1:-} EVAL_STEPS=200 SAVE_STEPS=100
case $PRESET in
  1.5b)
    : "${MODEL:=Qwen/Qwen2.5-1.5B-Instruct}" "${EPISODES:=122880}" "${EVAL_ROWS:=256}" "${EVAL_PAIRS:=2000}"
    : "${MICRO:=4}"
    PAIR_BATCH=128 RL_BATCH=512 RESPONSE_LENGTH=1024
    ;;
  smoke)
    : "${MODEL:=HuggingFaceTB/SmolLM2-135M-Instruct}" "${ROWS:=4}" "${EPISODES:=4}" "${EVAL_ROWS:=2}" "${EVAL_PAIRS:=2}"
    : "${MICRO:=2}"
    PAIR_BATCH=2 RL_BATCH=2 RESPONSE_LENGTH=16
    ;;
  *) echo "usage: $0 smoke|1.5b" >&2 && exit 2 ;;
esac
: "${SFT_MODEL:=$MODEL}"
source "$(dirname "$0")/common.sh"

OFFLINE="--num_train_epochs 1 --max_prompt_length 1024 --max_length 2048" # a chat that does not fit is skipped
LENGTHS="--max_prompt_length 1024 --response_length $RESPONSE_LENGTH"

prepare
for seed in $SEEDS; do
  begin "$seed"

  stage reward_model reward_model.py --model_name_or_path "$SFT" "${PREFERENCES[@]}" \
    $(batch $PAIR_BATCH) $OFFLINE --learning_rate 1e-5 --max_grad_norm 1 --center_rewards_coefficient 0.01

  stage dpo dpo.py --model_name_or_path "$SFT" "${PREFERENCES[@]}" \
    $(batch $PAIR_BATCH) $OFFLINE --learning_rate 5e-7 --max_grad_norm 1 --beta 0.1

  stage ppo ppo.py --model_name_or_path "$SFT" "${DEMONSTRATIONS[@]}" \
    $(batch $RL_BATCH 1) --total_episodes "$EPISODES" --learning_rate 1e-6 --max_grad_norm 1 --num_ppo_epochs 4 \
    --kl_coef 0.03 --reward_model_path "$REWARD" $LENGTHS --temperature 0.7 --missing_eos_score -2 \
    --local_rollout_forward_batch_size $((16 * MICRO))

  stage rloo rloo.py --model_name_or_path "$SFT" "${DEMONSTRATIONS[@]}" \
    $(batch $RL_BATCH 1) --total_episodes "$EPISODES" --learning_rate 1e-6 --max_grad_norm 1 --num_ppo_epochs 1 \
    --rloo_k 2 --kl_coef 0.03 --reward_model_path "$REWARD" $LENGTHS --temperature 0.7 --missing_eos_score -2 \
    --local_rollout_forward_batch_size $((16 * MICRO))

  evaluate $LENGTHS --temperature 0.7 --judge_task chat
done
report
