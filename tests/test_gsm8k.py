"""The recipe for verifiable rewards."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT
from tiny import write_rows

from benchmark import gsm8k_rewards, prepare
from benchmark.files import read_rows


@pytest.mark.parametrize(
    ("opening", "text", "marker", "accuracy", "form"),
    [
        ("", "3 + 4 is 7\n#### 1,200", "####", 1, 1),
        ("", "#### 1200 apples, not 7", "####", 1, 0),
        ("", "7, so 1200.", "####", 1, 0),
        ("", "1200 #### 7", "####", 0, 1),
        ("", r"So \boxed{1200} for all 7.", "####", 1, 0),
        ("", "#### 1200/7", "####", 0, 0),
        ("1200 + 0 =", " 1200", "=", 1, 1),
        ("1200 + 0 =", " 1200\n7 + 0 = 7", "=", 1, 0),
        ("0 + 1200 =", " no idea", "=", 0, 0),
        ("1200 + 0 =", " no idea", "=", 0, 0),
    ],
)
def test_accuracy_and_form_are_apart(opening, text, marker, accuracy, form):
    prompt = [{"role": "user", "content": "?"}] + [{"role": "assistant", "content": opening}] * bool(opening)
    columns = dict(prompts=[prompt], completions=[[{"content": text}]], answer=["1200"], marker=[marker])
    assert (gsm8k_rewards.accuracy(**columns), gsm8k_rewards.form(**columns)) == ([accuracy], [form])


def test_held_out_sums_are_not_trained_on_in_either_order():
    splits = prepare.sums(prepare.sum_problem)
    train, held_out = (
        {frozenset(row["prompt"][2]["content"].split()) for row in splits[s]} for s in ("train", "validation")
    )
    assert len(held_out) == 1000 and not train & held_out
    assert all(sum(map(int, row["prompt"][2]["content"].split()[::2])) == int(row["answer"]) for row in splits["train"])


def test_gsm8k_keeps_its_order_so_that_a_run_resumes_on_data_prepared_again(tmp_path):
    for split in ("train", "test"):
        rows = [{"question": f"{split}?", "answer": f"600 * 2 = 1200\n#### 1,20{i}"} for i in range(6)]
        write_rows(tmp_path / f"{split}.jsonl", rows)
    prepare.main(prepare.Args("gsm8k", tmp_path / "out", str(tmp_path), max_validation_rows=4))
    rows = read_rows(tmp_path / "out/validation.jsonl")
    assert [row["answer"] for row in rows] == ["1200", "1201", "1202", "1203"]
    assert rows[0]["prompt"][0]["content"].startswith("test?")


@pytest.mark.slow
def test_the_smoke_preset_runs_to_its_report(tmp_path):
    env = os.environ | {"OUT": str(tmp_path), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", "benchmark/gsm8k.sh", "smoke"], cwd=ROOT, env=env, check=True)
    table = pd.read_csv(tmp_path / "report/results.csv").query("metric == 'eval/pass@1'")
    assert table[["experiment", "step"]].values.tolist() == [["RLOO", 1], ["GRPO", 1]]
    assert table["mean"].iloc[1] == read_rows(tmp_path / "seed-44413/grpo/metrics.jsonl")[-1]["eval/pass@1"]
