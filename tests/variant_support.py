"""Checks that examples/dpo_seq2seq.py and examples/dpo_vision.py share, against DPO on one sequence at a time."""

import copy
import math
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from helpers import ROOT, assert_refused, run

# Seven training rows in batches of four: the second batch is short, and the third starts an epoch.
TRAINING = dict(max_steps=4, per_device_train_batch_size=4, gradient_accumulation_steps=1, dataset_eval_split="test")
TRAINING |= dict(beta=0.5, learning_rate=2e-3, adam_epsilon=1e-2, weight_decay=0.1, max_grad_norm=3.0, seed=5)
TWO_PROCESSES = dict(per_device_train_batch_size=1, gradient_accumulation_steps=2)

# Runs in the script's process. It notes every step's gradients, and the batch size and dtype of modules' outputs.
SPY = """
import gc, os, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
gradients, calls = [], []

def note_step(optimizer, *_):
    gradients.append([None if p.grad is None else p.grad.clone() for p in optimizer.param_groups[0]["params"]])
    torch.save((gradients, calls), "FOLDER/" + os.getenv("RANK", "0"))

def note_call(module, inputs, output):
    if hasattr(output, "last_hidden_state") or type(module) is torch.nn.Linear:
        hidden = getattr(output, "last_hidden_state", output)
        calls.append((type(module).__name__, len(hidden), hidden.dtype))

def destroy_last(group=None, destroy=torch.distributed.destroy_process_group):
    wrappers = [thing for thing in gc.get_objects() if type(thing) is torch.nn.parallel.DistributedDataParallel]
    assert not wrappers, "DDP outlives its process group, which now and then hangs the exit"
    destroy(group)

torch.distributed.destroy_process_group = destroy_last
register_optimizer_step_pre_hook(note_step)
torch.nn.modules.module.register_module_forward_hook(note_call)
"""

DIE_IN_THE_SECOND_SAVE = """
import os, torch
save, paths = torch.save, []

def save_half(state, path):
    save(state, path)
    paths.append(path)
    if len(paths) == 2:
        os.truncate(path, os.path.getsize(path) // 2)
        os._exit(9)

torch.save = save_half
"""

# The last process sends itself a signal in its second optimizer step.
SIGNAL = """
import os, signal
from torch.optim.optimizer import register_optimizer_step_pre_hook
steps = []

def send(*_):
    steps.append(1)
    if len(steps) == 2 and os.getenv("RANK") != "0":
        os.kill(os.getpid(), signal.NAME)

register_optimizer_step_pre_hook(send)
"""
# Nobody reads what it prints from its second optimizer step on, as when Ctrl-C has ended `tee`.
BROKEN_PIPE = """
import os
from torch.optim.optimizer import register_optimizer_step_pre_hook
steps = []

def break_pipe(*_):
    steps.append(1)
    if len(steps) == 2:
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        os.dup2(writer, 2)

register_optimizer_step_pre_hook(break_pipe)
"""

# It does ACTION at the held-out rows, which are the only ones that it runs without gradients.
IN_EVALUATION = """
import os, signal, torch

def act(module, inputs):
    if type(module) is torch.nn.Linear and not torch.is_grad_enabled():
        ACTION

torch.nn.modules.module.register_module_forward_pre_hook(act)
"""
FULL_DISK = """
import transformers

def fail(*args, **options):
    raise OSError("No space left on device")

transformers.PreTrainedModel.save_pretrained = fail
"""


def released(path, folder):
    """A file as it was in the release, whose runs must still resume."""
    source = subprocess.run(["git", "show", f"2f3e065:{path}"], cwd=ROOT, capture_output=True)
    if source.returncode:
        (pytest.fail if os.getenv("REQUIRE_ENGINES") else pytest.skip)("needs the repository's history")
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    (folder / path).write_bytes(source.stdout)
    return folder / path


def write_splits(folder, **splits):
    folder.mkdir()
    for split, rows in splits.items():
        Dataset.from_list(rows).to_parquet(folder / f"{split}.parquet")
    return folder


class Case:
    """A script, a tiny model, data, and a run on one process. `logp(model, row, side)` is the plain forward."""

    def __init__(self, script, auto_class, logp, folder, train, test, **flags):
        self.script, self.auto_class, self.logp, self.train, self.test = script, auto_class, logp, train, test
        data = write_splits(folder / "data", train=train, test=test)
        self.flags = TRAINING | dict(model_name_or_path=folder / "model", dataset_name=data) | flags
        self.result = self.spy(folder / "out")

    def spy(self, folder, engine=None, env=None, **changes):
        with tempfile.TemporaryDirectory() as notes:
            result = run(self.script, folder, self.flags | changes, engine, env, before=SPY.replace("FOLDER", notes))
            result.gradients, result.calls = torch.load(Path(notes, "0"))
        return result

    def plain_metrics(self, policy, reference, rows):
        def reward(row, side):
            return self.flags["beta"] * (self.logp(policy, row, side) - self.logp(reference, row, side))

        margins = torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in rows])
        return -margins.sigmoid().log().mean(), margins.mean().item(), (margins > 0).float().mean().item()

    def assert_equals_plain_dpo(self):
        flags, result = self.flags, self.result
        policy = self.auto_class.from_pretrained(flags["model_name_or_path"])
        reference = copy.deepcopy(policy).requires_grad_(False)
        if policy.config.model_type == "marian":  # its positions are a fixed table
            policy.get_encoder().embed_positions.requires_grad_(False)
            policy.get_decoder().embed_positions.requires_grad_(False)
        if flags["lora_r"]:
            import peft

            torch.manual_seed(flags["seed"])
            lora = peft.LoraConfig(r=flags["lora_r"], lora_alpha=32, target_modules="all-linear")
            policy = peft.get_peft_model(policy, lora).eval()
        settings = dict(lr=flags["learning_rate"], eps=flags["adam_epsilon"], weight_decay=flags["weight_decay"])
        optimizer = torch.optim.AdamW(policy.parameters(), **settings)
        orders = [np.random.default_rng([flags["seed"], epoch]).permutation(7) for epoch in (0, 1)]
        batches = [batch for order in orders for batch in (order[:4], order[4:])]
        for step, batch in enumerate(batches):
            loss, margin, _ = self.plain_metrics(policy, reference, [self.train[i] for i in batch])
            assert result.metric("train/loss")[step] == pytest.approx(loss.item(), abs=1e-4)
            assert result.metric("train/rewards/margins")[step] == pytest.approx(margin, abs=2e-4)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), flags["max_grad_norm"])
            gradients = [weight.grad for weight in policy.parameters()]
            torch.testing.assert_close(result.gradients[step], gradients, rtol=1e-3, atol=1e-4)
            optimizer.param_groups[0]["lr"] = flags["learning_rate"] * math.cos(math.pi * step / 8) ** 2
            optimizer.step()
            optimizer.zero_grad()

        for model in (policy, self.auto_class.from_pretrained(result.folder)):  # the saved model is the trained one
            with torch.no_grad():
                loss, margin, accuracy = self.plain_metrics(model, reference, self.test)
            logged = [result.lines()[-1][f"eval/{name}"] for name in ("loss", "rewards/margins", "rewards/accuracies")]
            assert logged == pytest.approx([loss.item(), margin, accuracy], abs=2e-4)
            assert abs(margin) > 0.01

    def assert_same(self, other):
        for line, expected in zip(other.lines(), self.result.lines(), strict=True):
            if line["step"] == 1:  # every pair is a tie, which rounding may break
                del line["train/rewards/accuracies"], expected["train/rewards/accuracies"]
            assert line == pytest.approx(expected, abs=2e-4)
        torch.testing.assert_close(other.weights, self.result.weights, rtol=0, atol=2e-5)

    def assert_two_processes_with_recomputed_layers_equal_one(self, folder):
        two = self.spy(folder, "ddp", gradient_checkpointing=True, **TWO_PROCESSES)
        self.assert_same(two)
        torch.testing.assert_close(two.gradients, self.result.gradients, rtol=1e-3, atol=1e-4)

    def assert_resumes_after_a_kill_in_a_save(self, folder):
        flags = self.flags | dict(save_steps=1, resume=True)
        killed = run(self.script, folder, flags, before=DIE_IN_THE_SECOND_SAVE, check=False)
        assert killed.code == 9 and killed.metric("step") == [1, 2]
        resumed = self.spy(folder, save_steps=1, resume=True)
        assert len(resumed.gradients) == 3
        assert resumed.lines() == self.result.lines()
        torch.testing.assert_close(resumed.weights, self.result.weights, rtol=0, atol=0)
        assert resumed.lines("earlier.jsonl") == self.result.lines()[1:2]

    def assert_resumes_after_a_signal(self, folder, name, engine):
        flags = self.flags | (TWO_PROCESSES if engine else {})
        stopped = run(self.script, folder, flags, engine, before=SIGNAL.replace("NAME", name), check=False)
        assert_refused(stopped, "--resume goes on from step 2")
        resumed = self.spy(folder, resume=True)
        assert len(resumed.gradients) == 2 and not (folder / "checkpoint.pt").exists()
        self.assert_same(resumed)

    def assert_a_released_run_resumes(self, folder):
        old = released(f"examples/{self.script.name}", folder)
        stopped = run(old, folder / "out", self.flags, before=SIGNAL.replace("NAME", "SIGTERM"), check=False)
        assert_refused(stopped, "--resume goes on from step 2")
        resumed = self.spy(folder / "out", resume=True)
        assert len(resumed.gradients) == 2
        self.assert_same(resumed)

    def assert_the_model_is_saved_before_the_evaluation(self, folder):
        before = IN_EVALUATION.replace("ACTION", "raise MemoryError")
        failed = run(self.script, folder, self.flags, before=before, check=False)
        assert "MemoryError" in failed.stderr and failed.metric("eval/loss") == []
        torch.testing.assert_close(failed.weights, self.result.weights, rtol=0, atol=0)
        assert run(self.script, folder, self.flags | dict(resume=True)).lines() == self.result.lines()

    def edited(self, folder, old, new):
        """A copy of the script, alone in a folder."""
        text = self.script.read_text()
        assert old in text
        folder.mkdir(exist_ok=True)
        (folder / self.script.name).write_text(text.replace(old, new))
        return folder / self.script.name

    def assert_layers_are_recomputed(self, folder):
        recomputed = self.spy(folder, gradient_checkpointing=True)
        assert len(recomputed.calls) > 1.2 * len(self.result.calls)

    def assert_bf16_reaches_every_layer(self, folder):
        half = self.spy(folder, env={"ACCELERATE_MIXED_PRECISION": "bf16"})
        assert {dtype for name, _, dtype in half.calls if name == "Linear"} == {torch.bfloat16}
        assert half.metric("train/loss")[0] == pytest.approx(math.log(2), abs=1e-6)
        for ours, exact in zip(half.gradients[0], self.result.gradients[0], strict=True):
            assert (ours is None) == (exact is None)
        assert {weight.dtype for weight in half.weights.values()} == {torch.float32}

    def assert_a_run_is_kept_from_other_runs(self, folder):
        """Also that two processes can take over a checkpoint of one, and evaluate a finished run on another split."""
        self.assert_refuses(self.result.folder, "in use", "no checkpoint", resume=True)
        flags = self.flags | dict(save_steps=3)
        run(self.script, folder, flags | dict(dataset_eval_split="train"))
        files = {path: path.read_bytes() for path in folder.iterdir()}
        self.assert_refuses(folder, "in use")
        self.assert_refuses(folder, "--resume", "'beta': 0.5", resume=True, beta=0.1)
        assert files == {path: path.read_bytes() for path in folder.iterdir()}
        self.assert_same(run(self.script, folder, flags | TWO_PROCESSES | dict(resume=True), "ddp"))

    def assert_refuses(self, folder, *words, **changes):
        assert_refused(run(self.script, folder, self.flags | changes, check=False), *words)
