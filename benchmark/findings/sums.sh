# The runs of the findings lora and pass_at_k, which findings.sh sources. A base model half learns two-digit sums, and
# GRPO goes on from there: once with all weights, and once with LoRA of rank 1 at ten times the rate.
TASK=findings_sums ALL_STAGES="data sft grpo grpo_lora evaluate report verdict"
if [[ $PRESET == smoke ]]; then
  SFT_UPDATES=2 K=4 && : "${EPISODES:=256}" "${EVAL_ROWS:=8}"
else
  SFT_UPDATES=480 K=64
fi
: "${MODEL:=EleutherAI/pythia-14m}" "${SEEDS:=1 2 3}" "${EPISODES:=25600}" "${EVAL_ROWS:=256}" "${MICRO:=128}"
EVAL_PAIRS=1 EVAL_STEPS=0 SAVE_STEPS=0
source "$(dirname "$0")/common.sh"

TASK=plain_sums prepare
shrink --min_count 1000000 # only the bytes stay, so that each digit is a token

# All seeds start from this one base model.
begin 0 base
stage sft sft.py --model_name_or_path "$MODEL" "${DEMONSTRATIONS[@]}" $(batch 64) --max_steps $SFT_UPDATES \
  --learning_rate 3e-4 --warmup_steps 10 --max_grad_norm 1
SFT_MODEL=$SFT

CORRECT=benchmark/findings/reward.py:correct
GRPO=(--model_name_or_path "$SFT" --dataset_name "$OUT/data/problems" --reward_fn $CORRECT
  $(batch 128 1) --total_episodes "$EPISODES" --num_generations 8 --kl_coef 0 --lr_scheduler_type linear
  --response_length 4 --temperature 1)
for seed in $SEEDS; do
  begin "$seed"
  stage grpo grpo.py "${GRPO[@]}" --learning_rate 2e-5
  stage grpo_lora grpo.py "${GRPO[@]}" --learning_rate 2e-4 --lora_r 1 --lora_alpha 32
  EVAL_DATA=$OUT/data/problems/validation.jsonl evaluate --no_references --response_length 4 --temperature 1 \
    --kl_temperature 1 --batch_size 512 --judge_fn $CORRECT --pass_at_k $K
done
report
