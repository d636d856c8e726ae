"""Runs one of our scripts and then its trainer in TRL, from one model and on the same responses."""

import json
from dataclasses import dataclass, field

import torch
from helpers import OFFLINE, ROOT, run, run_command
from safetensors.torch import load_file
from tiny import EOS, REWARD_FUNCTIONS, SPECIAL, make_model, make_rows, make_tokenizer, save, write_rows

from benchmark.speed.runs import install_peer, peer_version

UPDATES = 3
RESPONSE_LENGTH = 8
TOKENIZER = make_tokenizer(add_bos=True, pad="<unk>")
DROPOUTS = {"gpt_neox": ["attention_dropout"], "gpt2": ["attn_pdrop", "embd_pdrop", "resid_pdrop"]}


@dataclass
class Case:
    script: str
    num_rows: int
    differences: list[str]  # the rows of "Where we differ" that act in this case
    both: dict  # the settings that have one name on both sides
    ours: dict = field(default_factory=dict)
    theirs: dict = field(default_factory=dict)
    counts_vowels: bool = False  # the score is a function's, with many ties, and not the reward model's
    kind: str = "gpt_neox"  # Pythia's positions are relative, and GPT-2's are absolute


def make_models(case, folder):
    """Tiny models with dropout. The policy often stops, and samples no other special token, so that a response's text
    gives its ids."""
    shape = dict(kind=case.kind, tie_word_embeddings=False) | dict.fromkeys(DROPOUTS[case.kind], 0.1)
    policy = make_model(**shape)
    last_norm = policy.base_model.ln_f if case.kind == "gpt2" else policy.base_model.final_layer_norm
    with torch.no_grad():  # the first feature is always 1, so its column of the head is a bias
        last_norm.weight[0] = 0
        last_norm.bias[0] = 1
        bias = policy.get_output_embeddings().weight[:, 0]
        bias[: len(SPECIAL)] = -30
        bias[EOS] = 2
    save(folder / "policy", policy, TOKENIZER)
    save(folder / "reward_model", make_model(seed=1, reward=True, **shape), TOKENIZER)
    (folder / "rewards.py").write_text(REWARD_FUNCTIONS)
    return folder


def rows_of(case):
    """One batch of rows, so that the order of the data cannot matter."""
    columns = {
        "sft": ["prompt", "completion"],
        "reward_model": ["prompt", "chosen", "rejected", "margin"],
        "dpo": ["prompt", "chosen", "rejected"],
    }.get(case.script, ["prompt"])
    rows = [row | {"margin": i / 10} for i, row in enumerate(make_rows(case.num_rows, seed=0))]
    return [{column: row[column] for column in columns} for row in rows]


def start_of(case, models):
    return models / ("reward_model" if case.script == "reward_model" else "policy")


def train_ours(case, models, folder, script=None):
    flags = dict(
        model_name_or_path=start_of(case, models), dataset_name=write_rows(folder / "rows.jsonl", rows_of(case))
    )
    if case.script not in OFFLINE:
        flags |= dict(response_length=RESPONSE_LENGTH, log_completions=True)
        if case.counts_vowels:
            flags["reward_fn"] = f"{models}/rewards.py:vowels"
        else:
            flags["reward_model_path"] = models / "reward_model"
    return run(script or case.script, folder / "ours", flags | case.both | case.ours)


def sampled_by(result):
    """The prompts of all updates in their order, and each prompt's responses as ids."""
    rows = []
    responses = {}
    for step in range(1, UPDATES + 1):
        episodes = result.lines(f"completions/step-{step}.jsonl")
        rows += [{"prompt": prompt} for prompt in dict.fromkeys(episode["prompt"] for episode in episodes)]
        for episode in episodes:
            ids = TOKENIZER.encode(episode["completion"], add_special_tokens=False) + [EOS]
            responses.setdefault(episode["prompt"], []).append(ids[:RESPONSE_LENGTH])
    return rows, responses


def weights_in(folder):
    weights = load_file(folder / "model.safetensors")
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def distances(case, models, ours, variants):
    """How far TRL ends from our run, as a share of our whole update, with each variant's differences taken out."""
    folder = ours.folder.parent
    rows, responses = (rows_of(case), {}) if case.script in OFFLINE else sampled_by(ours)
    folders = {name: folder / f"trl-{i}" for i, name in enumerate(variants)}
    job = dict(script=case.script, settings=case.both | case.theirs, counts_vowels=case.counts_vowels, updates=UPDATES)
    job |= dict(policy=models / "policy", reward_model=models / "reward_model", rows=rows, responses=responses)
    job |= dict(trl_folder=install_peer(case.script), trl_version=peer_version(case.script))
    job["dropouts"] = DROPOUTS[case.kind]
    job["variants"] = {str(folders[name]): taken_out for name, taken_out in variants.items()}
    (folder / "job.json").write_text(json.dumps(job, default=str))
    run_command([ROOT / "tests/replay_trl.py", folder / "job.json"], check=True)

    end = weights_in(ours.folder)
    update = (end - weights_in(start_of(case, models))).norm()
    return {name: float((weights_in(folders[name]) - end).norm() / update) for name in variants}
