"""dpo.py's first three losses equal TRL 1.20's, on real HH pairs and a pretrained model."""

import gzip
import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT, run
from tiny import write_rows

from benchmark.speed.runs import install_peer

HH = ROOT.parent / "shared/data/hh/test.jsonl.gz"
MODEL, MARKER = "distilbert/distilgpt2", "\n\nAssistant:"
SETTINGS = dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3, beta=0.1, max_grad_norm=1.0)
SETTINGS |= dict(learning_rate=2e-6, lr_scheduler_type="constant", weight_decay=0.0, adam_epsilon=1e-8)
LOSSES = {"sigmoid": 0.0, "robust": 0.1, "hinge": 0.0}  # and their label smoothing
THEIRS = """
import datasets, json, sys, trl
model, rows, folder, settings, losses = sys.argv[1:]
found = {}
for name, smoothing in json.loads(losses).items():
    options = dict(loss_type=name, label_smoothing=smoothing, bf16=False, use_cpu=True)
    options |= dict(logging_steps=1, save_strategy="no", report_to="none")
    config = trl.DPOConfig(folder, **options, **json.loads(settings))
    trainer = trl.DPOTrainer(model, args=config, train_dataset=datasets.Dataset.from_json(rows))
    trainer.train()
    found[name] = [line["loss"] for line in trainer.state.log_history if "loss" in line]
print(json.dumps(found))
"""


@pytest.mark.slow
@pytest.mark.skipif(not HH.exists(), reason="needs a sample of Anthropic/hh-rlhf")
def test_first_losses_equal_trls(tmp_path):
    with gzip.open(HH, "rt") as file:  # one batch of short single-turn pairs, so that the data order cannot matter
        pairs = [json.loads(line) for line in file if line.count("Assistant:") == 2 and len(line) < 450][:4]
    split = []
    for pair in pairs:
        cut = pair["chosen"].index(MARKER) + len(MARKER)
        split.append({"prompt": pair["chosen"][:cut]} | {side: text[cut:] for side, text in pair.items()})
    words = [MODEL, write_rows(tmp_path / "split.jsonl", split), tmp_path, json.dumps(SETTINGS), json.dumps(LOSSES)]
    env = os.environ | {"PYTHONPATH": str(install_peer("dpo"))}
    output = subprocess.check_output([sys.executable, "-c", THEIRS, *words], env=env, text=True)
    flags = SETTINGS | dict(model_name_or_path=MODEL, dataset_name=write_rows(tmp_path / "whole.jsonl", pairs))
    for name, theirs in json.loads(output.splitlines()[-1]).items():
        ours = run("dpo", tmp_path / name, flags | dict(loss_type=name, label_smoothing=LOSSES[name]))
        print(name, ours.metric("train/loss"), theirs)
        assert ours.metric("train/loss") == pytest.approx(theirs, abs=1e-3)
        assert theirs[2] < theirs[0] - 0.05
