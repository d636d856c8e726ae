#!/usr/bin/env bash
# Test a published finding on a very small model: benchmark/findings.sh lora|pass_at_k|overoptimization [smoke]
# It ends in OUT/NAME/figure.png and findings.json. docs/benchmarks.md has the criteria. Every setting is ours.
set -euo pipefail
FINDING=${1:-} PRESET=${2:-cpu}
case $FINDING/$PRESET in
  lora/cpu | lora/smoke | pass_at_k/cpu | pass_at_k/smoke) source "$(dirname "$0")/findings/sums.sh" ;;
  overoptimization/cpu | overoptimization/smoke) source "$(dirname "$0")/findings/gold.sh" ;;
  *) echo "usage: $0 lora|pass_at_k|overoptimization [smoke]" >&2 && exit 2 ;;
esac

if wanted verdict; then
  run verdict python -m benchmark.findings "$FINDING" --runs "$OUT" --seeds $SEEDS --out "$OUT/$FINDING"
fi
