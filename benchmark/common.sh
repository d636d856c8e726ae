# What the recipes share: launching, batch sizes, skipping and resuming. A recipe sets its preset's values, then sources
# this. docs/benchmarks.md lists the environment variables.

fail() {
  echo "error: $*" >&2
  exit 2
}

[[ -f sft.py && -d benchmark ]] || fail "run the recipe from the repository root"
: "${ALL_STAGES:=data sft reward_model dpo online_dpo ppo rloo evaluate report}"
: "${OUT:=runs/$TASK-$PRESET}" "${SEEDS:=44413}" "${STAGES:=$ALL_STAGES}" "${DRY_RUN:=0}" "${VLLM:=0}"
for name in $STAGES; do
  [[ " $ALL_STAGES " == *" $name "* ]] || fail "STAGES has '$name'; the stages are: $ALL_STAGES"
done
for name in ROWS EPISODES EVAL_ROWS EVAL_PAIRS; do
  [[ ${!name:-1} =~ ^[1-9][0-9]*$ ]] || fail "$name=${!name} is not a positive whole number"
done
[[ $SEEDS =~ ^[0-9\ ]+$ ]] || fail "SEEDS='$SEEDS' is not a list of whole numbers"
[[ $VLLM == [01] ]] || fail "VLLM=$VLLM must be 0 or 1"
[[ $MICRO =~ ^(2|4|8|16|32|64|128|256)$ ]] || fail "MICRO=$MICRO must be a power of two from 2 to 256"

if [[ $PRESET == smoke || $PRESET == cpu ]]; then
  GPUS=1 FROZEN= DTYPE=float32 # the small Pythias are only sound in fp32
  THREADS=${OMP_NUM_THREADS:-$(getconf _NPROCESSORS_ONLN)}
  LAUNCH=(--cpu --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no
    --num_cpu_threads_per_process "$THREADS")
else
  : "${GPUS:=8}" "${DTYPE:=bfloat16}"
  FROZEN=4 # micro-batches in a pass without gradients: ZeRO-3 gathers all weights for each pass
  [[ $GPUS =~ ^(1|2|4|8|16)$ ]] || fail "GPUS=$GPUS cannot share the batches evenly; use 1, 2, 4, 8 or 16"
  ((GPUS <= 8)) || echo "warning: GPUS=$GPUS starts all its processes on this one machine" >&2
  LAUNCH=(--config_file "${CONFIG:-benchmark/configs/zero2.yaml}" --num_processes "$GPUS")
fi
export WANDB_RUN_GROUP=${WANDB_RUN_GROUP:-$TASK-$PRESET}

DEMONSTRATIONS=(--dataset_name "$OUT/data/sft" --dataset_eval_split validation --max_eval_samples "$EVAL_ROWS")
PREFERENCES=(--dataset_name "$OUT/data/preferences" --dataset_eval_split validation --max_eval_samples "$EVAL_PAIRS")

# Skipping a finished stage is only right if it was trained for the same experiment.
EXPERIMENT="$TASK $PRESET MODEL=$MODEL DATA=${DATA:-} ROWS=${ROWS:-}"
EXPERIMENT+=" SFT_MODEL=${SFT_MODEL:-} REWARD_MODEL=${REWARD_MODEL:-} EPISODES=${EPISODES:-}${VARIANT:+ $VARIANT}"
for name in DATA_FLAGS VOCABULARY_FLAGS PAIRS_FLAGS; do
  EXPERIMENT+=${!name:+ $name=${!name}}
done
if [[ -f $OUT/experiment && $(<"$OUT/experiment") != "$EXPERIMENT" ]]; then
  fail "$OUT holds '$(<"$OUT/experiment")', not '$EXPERIMENT'; choose another OUT"
fi

# batch GLOBAL [MINIBATCHES]: the flags that make GLOBAL on $GPUS processes, with at most $MICRO in one forward pass.
batch() {
  local share=$(($1 / ${2:-1} / GPUS))
  local micro=$((share < MICRO ? share : MICRO))
  echo "--per_device_train_batch_size $micro --gradient_accumulation_steps $((share / micro))" \
    "${2:+--num_mini_batches $2} --world_size $GPUS"
}

wanted() { [[ " $STAGES " == *" $1 "* ]]; }
finished() { grep -qs '"finished": true' "$RUN/$1/args.json"; }

# compose STAGE COMMAND...: set COMMAND to the command with STAGE_FLAGS (say, $PPO_FLAGS) added.
compose() {
  local variable flags
  variable=$(tr a-z A-Z <<<"$1")_FLAGS
  read -ra flags <<<"${!variable:-}"
  COMMAND=("${@:2}" ${flags[@]+"${flags[@]}"})
}

# run STAGE COMMAND...: print that command, and run it.
run() {
  compose "$@"
  printf '%q ' "${COMMAND[@]}" | sed -E 's#://[^/ ]*@#://***@#g' | tr -d '\n' # a URL's password stays out of the log
  echo
  [[ $DRY_RUN != 0 ]] || "${COMMAND[@]}"
}

# once STAGE FOLDER COMMAND...: run a command that writes FOLDER, unless that very command has written it.
once() {
  compose "$1" "${@:3}"
  if [[ -f $2/command && $(<"$2/command") == "${COMMAND[*]}" ]]; then
    echo "# $2 is finished"
  else
    run "$1" "${@:3}"
    [[ $DRY_RUN != 0 ]] || echo "${COMMAND[*]}" >"$2/command"
  fi
}

prepare() {
  once data "$OUT/data" python -m benchmark.prepare "$TASK" --out "$OUT/data" ${DATA:+--data "$DATA"} \
    ${ROWS:+--max_train_rows "$ROWS"} --max_validation_rows $((EVAL_ROWS > EVAL_PAIRS ? EVAL_ROWS : EVAL_PAIRS)) "$@"
}

# shrink [FLAGS]: replace $MODEL by a copy that has only the tokens of the training data, and is far quicker on a CPU.
shrink() {
  once vocabulary "$OUT/data/model" python -m benchmark.vocabulary --model "$MODEL" \
    --data "$OUT/data/sft/train.jsonl" --out "$OUT/data/model" "$@"
  MODEL=$OUT/data/model
}

# begin SEED [FOLDER]: name this seed's folder and the two models that the later stages start from.
begin() {
  SEED=$1 RUN=$OUT/${2:-seed-$1} POLICIES=()
  SFT=${SFT_MODEL:-$RUN/sft} REWARD=${REWARD_MODEL:-$RUN/reward_model}
}

# unchanged NAME SCRIPT: whether $COMMAND and this very script made the stage. Only the script can tell whether the
# file of a reward function has changed.
unchanged() {
  grep -qF "\"command\": \"${COMMAND[*]}\"" "$RUN/$1/args.json" && cmp -s "$2" "$RUN/$1/${2##*/}" &&
    [[ ${COMMAND[*]} != *_fn* ]]
}

# stage NAME SCRIPT FLAGS...: train into $RUN/NAME, from its last checkpoint if it has one. A finished stage is skipped
# only if it is unchanged. Else its script's --resume judges, and stops on a setting or an edit that would alter the run.
stage() {
  local name=$1
  if [[ $name == sft && -n ${SFT_MODEL:-} || $name == reward_model && -n ${REWARD_MODEL:-} ]]; then
    return
  fi
  if [[ $name != sft && $name != reward_model ]]; then
    set -- "$@" ${FROZEN:+--frozen_batch_multiple "$FROZEN"}
    [[ $VLLM == 0 || $name == dpo ]] || set -- "$@" --use_vllm
  fi
  set -- "$@" --seed "$SEED" --output_dir "$RUN/$name" --run_name "$TASK-$PRESET-$name-$SEED" \
    --eval_steps "$EVAL_STEPS" --save_steps "$SAVE_STEPS" --save_total_limit "${SAVE_LIMIT:-1}" --resume \
    ${REPORT_TO:+--report_to "$REPORT_TO"}
  compose "$@"
  if finished "$name" && { ! wanted "$name" || unchanged "$name" "$2"; }; then
    echo "# $RUN/$name is finished"
  elif wanted "$name"; then
    run "$name" accelerate launch "${LAUNCH[@]}" "${@:2}"
    [[ $DRY_RUN != 0 ]] || echo "$EXPERIMENT" >"$OUT/experiment"
  else
    return 0
  fi
  [[ $name == sft || $name == reward_model ]] || POLICIES+=("$name" "$RUN/$name")
}

evaluate() {
  wanted evaluate || return 0
  if [[ -n ${REWARD_MODEL:-} ]] || finished reward_model || wanted reward_model; then
    set -- --reward_model_path "$REWARD" "$@"
  fi
  run evaluate python -m benchmark.evaluate --sft_model_path "$SFT" ${POLICIES[@]+--checkpoints "${POLICIES[@]}"} \
    --dataset_name "${EVAL_DATA:-$OUT/data/sft/validation.jsonl}" --max_samples "$EVAL_ROWS" \
    --output_dir "$RUN/evaluation" --seed "$SEED" --dtype "$DTYPE" "$@"
}

report() {
  wanted report || return 0
  run report python -m benchmark.report "$OUT" --out "$OUT/report" "$@"
}
