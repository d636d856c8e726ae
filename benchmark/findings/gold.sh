# The runs of the finding overoptimization, which findings.sh sources. It is tldr_gold.sh with shorter texts, one proxy
# and no KL penalty. PPO, RLOO and Online DPO get the same responses, updates and learning rate.
TASK=findings_gold ALL_STAGES="data sft pairs reward_model online_dpo ppo rloo evaluate report verdict"
if [[ $PRESET == smoke ]]; then
  N=4 && : "${ROWS:=256}" "${EPISODES:=64}" "${EVAL_ROWS:=8}"
else
  N=16
fi
: "${MODEL:=EleutherAI/pythia-14m}" "${SEEDS:=1 2 3}" "${ROWS:=2800}" "${EPISODES:=1024}" "${EVAL_ROWS:=96}"
: "${MICRO:=32}" "${SPLIT:=test}"
VARIANT="SPLIT=$SPLIT" EVAL_PAIRS=96 EVAL_STEPS=0 SAVE_STEPS=0
source "$(dirname "$0")/common.sh"
[[ $SPLIT == validation || $SPLIT == test ]] || fail "SPLIT=$SPLIT must be validation or test"

EVAL_DATA=$OUT/data/$SPLIT.jsonl
SAMPLING="--response_length 32 --temperature 0.7"
EOS_RULE="--missing_eos_score -8"
OFFLINE="$(batch 16) --max_grad_norm 1 --warmup_steps 5"

once data "$OUT/data" python -m benchmark.gold.prepare --out "$OUT/data" ${DATA:+--data "$DATA"} --model "$MODEL" \
  --max_train_rows "$ROWS" --max_test_rows "$EVAL_ROWS" --max_validation_rows "$EVAL_PAIRS" \
  --max_post_length 24 --max_summary_length 30

# All seeds start from this one SFT model, and train against this one proxy.
begin 0 base
stage sft sft.py --model_name_or_path "$OUT/data/model" --dataset_name "$OUT/data/sft" \
  --dataset_eval_split validation $OFFLINE --learning_rate 1e-4
if wanted pairs; then
  once pairs "$OUT/base/pairs" python -m benchmark.gold.pairs --sft_model_path "$SFT" \
    --train "$OUT/data/train.jsonl" --validation "$OUT/data/validation.jsonl" --out "$OUT/base/pairs" \
    --num_samples 4 $SAMPLING
fi
stage reward_model reward_model.py --model_name_or_path "$SFT" --dataset_name "$OUT/base/pairs" \
  --dataset_eval_split validation $OFFLINE --num_train_epochs 2 --learning_rate 1.5e-4 --lr_scheduler_type linear \
  --reference_dataset_name "$OUT/data/sft/validation.jsonl"
SFT_MODEL=$SFT REWARD_MODEL=$REWARD

UPDATES=$((EPISODES / 32))
# traced STAGE COMMAND...: a stage that keeps eight checkpoints, for the curves.
traced() { SAVE_STEPS=$((UPDATES < 8 ? 1 : UPDATES / 8)) SAVE_LIMIT=0 stage "$@"; }

for seed in $SEEDS; do
  begin "$seed"
  ONLINE=(--model_name_or_path "$SFT" --reward_model_path "$REWARD" --dataset_name "$OUT/data/train.jsonl"
    --learning_rate 3e-5 --lr_scheduler_type constant --max_grad_norm 1 $SAMPLING $EOS_RULE)
  # Online DPO counts pairs, and its loss needs a β above 0.
  traced online_dpo online_dpo.py "${ONLINE[@]}" $(MICRO=$((MICRO / 2)) batch 16) \
    --total_episodes $((EPISODES / 2)) --beta 0.02
  traced ppo ppo.py "${ONLINE[@]}" $(batch 32 1) --total_episodes "$EPISODES" --num_ppo_epochs 1 --kl_coef 0
  traced rloo rloo.py "${ONLINE[@]}" $(batch 32 1) --total_episodes "$EPISODES" --rloo_k 4 --kl_coef 0

  evaluate --no_references $SAMPLING --batch_size 128 $EOS_RULE --judge_fn benchmark/gold/scorers.py:gold \
    --judge_missing_eos_score 0 --curve_samples "$EVAL_ROWS" --best_of_n $N
done
report --preface "$OUT/data/about.md"
