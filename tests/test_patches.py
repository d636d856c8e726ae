"""The papers in examples/: each patch applies, trains what its equation says, and keeps the engines and the resume."""

import ast
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    assert_refused,
    assert_same_run,
    edited,
    need,
    plain_logprobs,
    run,
    run_command,
    section,
    slow,
    tool,
)
from tiny import CHATML, END, EOS, LETTERS, make_model, make_rows, make_tokenizer, save, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer
from variant_support import released

SCRIPT_OF = dict(distill="grpo", kto="dpo", simpo="dpo", dynamic_sampling="grpo", process_rewards="ppo")
ONE_UPDATE = dict(total_episodes=1, num_ppo_epochs=1, num_mini_batches=1, eval_dataset_name=None)
NO_REWARD = dict(reward_model_path=None, reward_fn=None, missing_eos_penalty=None)
FUNCTIONS = """
import json, math, os, random

def note(value):
    with open(os.getenv("NOTES", os.devnull), "a") as file:
        print(json.dumps(value), file=file)

def draw(ids):
    return random.Random(str(ids)).random()

def noted(prompts, completion_ids, **columns):
    # Prompts of odd length tie, and there a response of odd length is not judged.
    scores = [(None if len(ids) % 2 else 3) if len(p) % 2 else draw(ids) for p, ids in zip(prompts, completion_ids)]
    note(list(zip(prompts, completion_ids, scores)))
    return scores

def length(prompts, completion_ids, **columns):
    note(list(zip(prompts, completion_ids)))
    return [len(ids) / 4 for ids in completion_ids]

async def each_step(prompt, steps, completion_ids, **columns):
    note([prompt, completion_ids, steps])
    return [step.count("a") - 0.5 for step in steps]

def one_more(steps, **columns):
    return [0] * (len(steps) + 1)

def not_finite(steps, **columns):
    return [math.nan] * len(steps)

def by_index(steps, **columns):
    return {i: 1.0 for i in range(len(steps))}

def answers(completion, **columns):
    return "e"

class Game:
    def __init__(self, **columns):
        pass

    def step(self, completion):
        return None, 1.0, True
"""


def apply(name, source, folder):
    """As the patch's own text says, but it must fit exactly."""
    words = ["patch", "--fuzz=0", "--force", "-o", folder / f"{name}.py", f"{SCRIPT_OF[name]}.py"]
    done = subprocess.run([*words, f"examples/{name}.patch"], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout}{done.stderr}run python tools/remake_patches.py"
    return folder / f"{name}.py"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patches")
    (folder / "functions.py").write_text(FUNCTIONS)
    save(folder / "teacher", make_model("gpt_neox", seed=3))
    for name, rows in (("labelled", make_rows(10, seed=2)), ("held_out", make_rows(3, seed=3))):
        unpaired = [(row["prompt"], row[side], side == "chosen") for row in rows for side in ("chosen", "rejected")]
        write_rows(folder / f"{name}.jsonl", [dict(prompt=p, completion=c, label=label) for p, c, label in unpaired])
    return folder


@pytest.fixture
def train(world, files, tmp_path):
    """Run a patched script with its original's flags, its own, and these."""
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    own = {
        "distill": dict(teacher_model_path=files / "teacher"),
        "kto": dict(dataset_name=files / "labelled.jsonl", eval_dataset_name=files / "held_out.jsonl", rpo_alpha=None),
        "dynamic_sampling": NO_REWARD | dict(reward_fn=f"{files}/functions.py:noted"),
        "process_rewards": dict(process_reward_fn=f"{files}/functions.py:each_step", step_separator="a"),
    }

    def train(name, out="out", engine=None, check=True, script=None, **changes):
        flags = world.flags(SCRIPT_OF[name], **own.get(name, {}) | changes)
        env = {"NOTES": str(tmp_path / "notes.jsonl")}
        return run(script or apply(name, ROOT, tmp_path), tmp_path / out, flags, engine, env, check=check)

    return train


def notes(folder):
    """What the functions above were given, a line a call."""
    return [json.loads(line) for line in (folder / "notes.jsonl").read_text().splitlines()]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder).encode


def assert_stepped(result, model, loss):
    """The run made one step of AdamW on this loss, with the settings of `World.flags`."""
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()
    torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3, weight_decay=0.01).step()
    assert result.metric("train/grad_norm") == pytest.approx([norm], rel=1e-3) and norm > 0.1
    torch.testing.assert_close(load(result.folder)[0].state_dict(), model.state_dict(), rtol=0, atol=1e-5)


def standardized(scores):
    return (np.array(scores) - np.mean(scores)) / (np.std(scores, ddof=1) + 1e-4)


def test_each_patch_applies_and_is_clean(tmp_path):
    assert {path.stem for path in ROOT.glob("examples/*.patch")} == set(SCRIPT_OF)
    for name, script in SCRIPT_OF.items():
        header = (ROOT / f"examples/{name}.patch").read_text().partition("\n--- ")[0]
        assert f"patch -o {name}.py {script}.py examples/{name}.patch" in header
        apply(name, ROOT, tmp_path)
    for words in (["check"], ["format", "--diff"]):
        command = [sys.executable, "-m", "ruff", *words, "--no-cache", "--config", ROOT / "pyproject.toml", tmp_path]
        subprocess.run(command, check=True)


EQUATION_OF = {
    "distill": "β·(log π_teacher − log π_old)",
    "kto": "λ_D·σ(β(z − r))",
    "simpo": "−log σ(r(chosen) − r(rejected) − γ)",
    "dynamic_sampling": "max(score_1 … score_k) > min(score_1 … score_k)",
    "process_rewards": "the reward of a step that ends at t",
}


@pytest.mark.parametrize("name", SCRIPT_OF)
def test_help_shows_the_patchs_own_paper_equation_and_launch_line(name, tmp_path):
    shown = run_command([apply(name, ROOT, tmp_path), "--help"], check=True).stdout
    shown = " ".join(shown.split())
    description = re.search(r"(?s)\(\w+ et al\. .*?╭", shown)[0]
    base = ast.get_docstring(ast.parse((ROOT / f"{SCRIPT_OF[name]}.py").read_text()))
    assert EQUATION_OF[name] in description and re.search(r"arXiv [\d.]+\d", base)[0] not in description
    assert re.findall(r"accelerate launch (\S+)", description) == [f"{name}.py"]
    launch_line = description.partition("accelerate launch")[2]
    assert set(re.findall(r"--\w+", launch_line)) <= set(re.findall(r"│ (--\w+)", shown))


def test_simpo_has_mean_logprobs_a_margin_and_no_reference(train, world, tmp_path):
    model, encode = load(world.policy)

    def reward(row, side):
        return 2.5 * plain_logprobs(model, encode(row["prompt"]), [*encode(row[side]), EOS]).mean()

    margins = torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in world.rows[:8]])
    gamma = margins.topk(3).values[1:].mean().item()  # two pairs of the eight are above it
    data = write_rows(tmp_path / "pairs.jsonl", world.rows[:8])
    result = train("simpo", dataset_name=data, eval_dataset_name=None, max_steps=1, rpo_alpha=0, beta=2.5, gamma=gamma)
    loss = F.softplus(gamma - margins).mean()
    assert "reference: none" in result.stdout
    for name, values in {"loss": loss, "rewards/margins": margins, "rewards/above_margin": margins > gamma}.items():
        assert result.metric(f"train/{name}") == pytest.approx([values.float().mean().item()], abs=1e-5)
    assert_stepped(result, model, loss)


TRL_KTO = """
import json, pathlib, sys
import datasets, transformers, trl
policy, reference, rows, folder, settings = sys.argv[1:]
datasets.Dataset.shuffle = lambda data, seed: data  # the rows are in our order
config = trl.KTOConfig(folder, bf16=False, use_cpu=True, logging_steps=1, report_to="none", **json.loads(settings))
models = [transformers.AutoModelForCausalLM.from_pretrained(at, attention_dropout=0.0) for at in (policy, reference)]
trainer = trl.KTOTrainer(*models, args=config, train_dataset=datasets.Dataset.from_json(rows))
trainer.train()
pathlib.Path(folder, "history.json").write_text(json.dumps(trainer.state.log_history[:-1]))
"""


@pytest.mark.parametrize("clamped", [False, True])
def test_kto_equals_trls(clamped, train, world, files, tmp_path):
    """Five updates of four rows. The reference is another model: swap the two, and z's first estimate is below 0."""
    policy, reference = (files / "teacher", world.policy) if clamped else (world.policy, files / "teacher")
    settings = dict(per_device_train_batch_size=4, max_steps=5, beta=0.3, desirable_weight=1.3, undesirable_weight=0.7)
    settings |= dict(learning_rate=1e-3, lr_scheduler_type="constant", adam_epsilon=1e-3, max_grad_norm=0.5)
    settings |= dict(weight_decay=0.0)
    ours = train("kto", model_name_or_path=policy, ref_model_name_or_path=reference, eval_dataset_name=None, **settings)
    rows = [json.loads(line) for line in (files / "labelled.jsonl").read_text().splitlines()]
    data = write_rows(tmp_path / "ordered.jsonl", [rows[i] for i in np.random.default_rng([1, 0]).permutation(20)])
    (tmp_path / "theirs.py").write_text(TRL_KTO)
    run_command([tmp_path / "theirs.py", policy, reference, data, tmp_path, json.dumps(settings)], True)
    for line, theirs in zip(ours.lines(), json.loads((tmp_path / "history.json").read_text()), strict=True):
        shared = {name: theirs[name] for name in theirs if re.match("loss|kl|grad_norm|rewards/[crm]|logps/", name)}
        assert len(shared) > 4 and {name: line[f"train/{name}"] for name in shared} == pytest.approx(shared, abs=1e-3)
    assert (ours.metric("train/kl")[0] == 0) == clamped


def test_kto_fits_a_long_prompt_to_another_rows_long_completion(train, tmp_path):
    """GPT-2 has no position past its context. The labels are as a spreadsheet writes them."""
    model = save(tmp_path / "gpt2", make_model("gpt2", max_position_embeddings=128))
    (tmp_path / "rows.csv").write_text(f"prompt,completion,label\n{'e' * 100},a,TRUE\ne,{'c' * 100},0\n")
    result = train("kto", model_name_or_path=model, dataset_name=tmp_path / "rows.csv", eval_dataset_name=None)
    assert result.metric("train/rewards/chosen")[-1] > 0 > result.metric("train/rewards/rejected")[-1]


def test_kto_reads_chats_with_and_without_the_converter(train, tmp_path):
    """Only the converter reads ShareGPT's keys, and only it tokenizes a special token's name as text."""
    tokenizer = make_tokenizer(LETTERS + "<>", template=CHATML)
    model = save(tmp_path / "chat", make_model(vocab_size=len(tokenizer)), tokenizer)
    plain = []
    share_gpt = []
    for prompt, answer, label in [("e", "ab", True), ("fg", "c", False), ("h", "ba", True)]:
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        plain.append(dict(prompt=messages[:1], completion=messages[1:], label=label))
        turns = [{"from": "human", "value": prompt}, {"from": "gpt", "value": answer}]
        share_gpt.append(dict(conversations=turns, label=label))
    quoting = plain[1] | {"completion": [{"role": "assistant", "content": "<eos>d"}]}
    results = {}
    for name, rows in {"plain": plain, "share_gpt": share_gpt, "quoting": [quoting, *plain]}.items():
        data = write_rows(tmp_path / f"{name}.jsonl", rows)
        results[name] = train("kto", name, model_name_or_path=model, dataset_name=data, eval_dataset_name=None)
        assert ("convert_data.py wrote" in results[name].stdout) == (name != "plain")
    assert_same_run(results["share_gpt"], results["plain"])

    policy, encode = load(model)
    prompt = encode("<|start|>user\nfg<|end|>\n<|start|>assistant\n")
    answers = [[encode(letter)[0] for letter in text] + [END] for text in ("<eos>d", "c")]
    expected = np.mean([plain_logprobs(policy, prompt, answer).sum().item() for answer in answers])
    assert results["quoting"].metric("train/logps/rejected")[0] == pytest.approx(expected, abs=1e-4)


def test_kto_logs_no_margin_for_a_batch_of_one_label(train, tmp_path):
    data = write_rows(tmp_path / "good.jsonl", [dict(prompt=prompt, completion="a", label=1) for prompt in "ef"])
    [line] = train("kto", dataset_name=data, eval_dataset_name=None, max_steps=1).lines()
    assert [name for name in line if "rewards/" in name] == ["train/rewards/chosen"]


def test_distillation_adds_the_teachers_log_ratio_to_each_tokens_advantage(train, world, files, tmp_path):
    flags = NO_REWARD | ONE_UPDATE | dict(reward_fn=f"{files}/functions.py:length", kl_coef=0.5, temperature=0.8)
    result = train("distill", **flags)
    (model, encode), (teacher, _), [episodes] = load(world.policy), load(files / "teacher"), notes(tmp_path)
    losses, kls = [], []
    for prompt in dict(episodes):
        group = [ids for each, ids in episodes if each == prompt]
        for ids, advantage in zip(group, standardized([len(ids) / 4 for ids in group]), strict=True):
            logprobs = plain_logprobs(model, encode(prompt), ids, 0.8)
            logratio = (logprobs - plain_logprobs(teacher, encode(prompt), ids, 0.8)).detach()
            losses.append((-(advantage - 0.5 * logratio) * logprobs).mean())
            kls.append(logratio.sum().item())
    assert result.metric("train/objective/teacher_kl") == pytest.approx([np.mean(kls)], abs=1e-4)
    assert_stepped(result, model, torch.stack(losses).mean())


def test_distillation_learns_from_one_response_a_prompt_and_no_reward(train, world):
    flags = NO_REWARD | dict(num_generations=None, num_ppo_epochs=1, num_mini_batches=1, eval_num_generations=16)
    result = train("distill", **flags, per_device_train_batch_size=32, total_episodes=32 * 12, learning_rate=3e-3)
    before, after = result.metric("eval/objective/teacher_kl")
    assert after < 0.7 * before and result.args["num_generations"] == 1


def test_distillation_plays_an_environment_that_pays_nothing(train, files):
    flags = NO_REWARD | ONE_UPDATE | dict(num_generations=1, response_length=40)
    result = train("distill", **flags, env_fn=f"{files}/functions.py:answers")
    assert result.metric("train/completions/mean_turns")[0] > 1 and result.metric("train/grad_norm")[0] > 0
    paying = train("distill", "paying", check=False, **flags, env_fn=f"{files}/functions.py:Game")
    assert_refused(paying, "a reward needs --num_generations")


def test_dynamic_sampling_draws_until_no_group_is_tied(train, world, tmp_path):
    result = train("dynamic_sampling", **ONE_UPDATE, per_device_train_batch_size=24, log_completions=True)
    draws, lines = notes(tmp_path), result.lines("completions/step-1.jsonl")
    untied = np.cumsum([sum(len(prompt) % 2 == 0 for prompt, _, _ in draw) for draw in draws])
    assert untied[-2] < 24 <= untied[-1] and result.metric("train/sampling/draws") == [len(draws)]
    scores = [score for draw in draws for _, _, score in draw if score is not None]
    assert result.metric("train/sampling/scores") == pytest.approx([np.mean(scores)])
    assert result.metric("train/frac_reward_zero_std") == [0] and len(lines) == 24

    (model, encode), terms = load(world.policy), []
    ids_of = {(prompt, score): ids for draw in draws for prompt, ids, score in draw}
    for group in (lines[i : i + 4] for i in range(0, 24, 4)):
        for line, advantage in zip(group, standardized([line["score"] for line in group]), strict=True):
            ids = ids_of[line["prompt"], line["score"]]
            terms.append(-advantage * plain_logprobs(model, encode(line["prompt"]), ids))
    assert_stepped(result, model, torch.cat(terms).mean())


def test_dynamic_sampling_with_one_draw_is_dapo(train, world, files, tmp_path):
    """Tied groups fill the batch."""
    flags = NO_REWARD | dict(reward_fn=f"{files}/functions.py:noted", num_mini_batches=1, eval_dataset_name=None)
    ours = train("dynamic_sampling", max_draws=1, **flags)
    theirs = run("grpo", tmp_path / "dapo", world.flags("grpo", loss_type="dapo", **flags))
    assert max(ours.metric("train/frac_reward_zero_std")) > 0
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=1e-5)


def test_each_steps_reward_lands_on_its_last_token(train, files, tmp_path):
    """With so few letters, responses have many steps, blank lines and special tokens. The critic starts at 0."""
    tokenizer = make_tokenizer("ab \n", special=["<unk>", "<bos>", "<eos>"])
    policy = save(tmp_path / "policy", make_model(vocab_size=7), tokenizer)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "ab"}, {"prompt": "b a"}])
    flags = NO_REWARD | ONE_UPDATE | dict(model_name_or_path=policy, dataset_name=data, per_device_train_batch_size=32)
    flags |= dict(step_separator=None, response_length=16, missing_eos_penalty=2, lam=0.5, vf_coef=0)
    result = train("process_rewards", **flags, whiten_rewards=False)
    (model, encode), logprobs, returns, totals = load(policy), [], [], []
    for prompt, ids, steps in notes(tmp_path):
        found = list(re.finditer(r"[\s_]*[ab][^\n]*\n?", "".join("___ab \n"[token] for token in ids)))
        assert steps == [each[0].replace("_", "") for each in found]
        rewards = np.zeros(len(ids))
        rewards[[each.end() - 1 for each in found]] = [step.count("a") - 0.5 for step in steps]
        totals.append((rewards.sum(), len(steps)))
        rewards[-1] -= 2 * (ids[-1] != EOS)
        returns += [sum(0.5**i * reward for i, reward in enumerate(rewards[t:])) for t in range(len(ids))]
        logprobs.append(plain_logprobs(model, encode(prompt), ids, 0.7))
    assert {0, 1, 2} <= {count for _, count in totals}
    logged = result.metric("train/objective/process_reward") + result.metric("train/completions/mean_steps")
    assert logged == pytest.approx(np.mean(totals, axis=0))
    assert result.metric("train/loss/value_avg") == pytest.approx([np.square(returns).mean() / 2], rel=1e-4)
    advantages = torch.tensor((returns - np.mean(returns)) / np.std(returns))
    assert_stepped(result, model, (-advantages * torch.cat(logprobs)).mean())


ENGINE_OF = dict(distill="zero3", kto="zero2", simpo="ddp", dynamic_sampling="ddp", process_rewards="ddp")


@pytest.mark.parametrize("name", SCRIPT_OF)
def test_a_patched_script_keeps_its_engines_and_resume(name, train):
    """Two processes make one update, and resume for two more. One process makes all three."""
    per_update = {"max_steps": 1} if SCRIPT_OF[name] == "dpo" else {"total_episodes": 16}
    flags = dict(lr_scheduler_type="constant", save_steps=1)
    whole = flags | {flag: 3 * count for flag, count in per_update.items()}
    layout = dict(engine=ENGINE_OF[name], per_device_train_batch_size=2, gradient_accumulation_steps=2)
    train(name, **flags | per_update, **layout)
    resumed = train(name, **whole, **layout, resume=True)
    assert_same_run(resumed, train(name, "alone", **whole))
    assert "resuming from" in resumed.stdout and resumed.args["algorithm"] == name


@pytest.mark.parametrize("name", SCRIPT_OF)
def test_a_run_of_the_released_patch_resumes(name, train, tmp_path):
    """The released one makes one update, and today's two more."""
    for path in (f"{SCRIPT_OF[name]}.py", f"examples/{name}.patch"):
        released(path, tmp_path / "released")
    per_update = {"max_steps": 1} if SCRIPT_OF[name] == "dpo" else {"total_episodes": 16}
    flags = dict(lr_scheduler_type="constant", save_steps=1)
    whole = flags | {flag: 3 * count for flag, count in per_update.items()}
    old = apply(name, tmp_path / "released", tmp_path / "released")
    train(name, script=old, **flags | per_update)
    resumed = train(name, **whole, resume=True)
    assert "resuming from" in resumed.stdout and "functions.py has changed" not in resumed.stdout
    unbroken = train(name, "unbroken", script=old, **whole)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=1e-5)
    for line, expected in zip(resumed.lines(), unbroken.lines(), strict=True):
        assert line.keys() >= expected.keys()


def test_a_run_knows_its_teacher_and_its_process_reward_by_content(train, files, tmp_path):
    teacher = shutil.copytree(files / "teacher", tmp_path / "teacher")
    train("distill", **ONE_UPDATE, teacher_model_path=teacher)
    save(teacher, make_model(seed=4))
    again = train("distill", check=False, **ONE_UPDATE, teacher_model_path=teacher, resume=True)
    assert_refused(again, "teacher_model_path_fingerprint")

    judge = shutil.copy(files / "functions.py", tmp_path / "judge.py")
    flags = ONE_UPDATE | dict(process_reward_fn=f"{judge}:each_step")
    train("process_rewards", "steps", **flags)
    judge.write_text(FUNCTIONS.replace("- 0.5", "- 0.25"))
    assert_refused(train("process_rewards", "steps", check=False, **flags, resume=True), "judge.py", "changed")


def test_distillation_refuses_what_it_would_get_wrong(train, tmp_path):
    other = save(tmp_path / "other", tokenizer=make_tokenizer(LETTERS[::-1]))
    assert_refused(train("distill", check=False, teacher_model_path=other), "another vocabulary")
    short = save(tmp_path / "short", make_model(max_position_embeddings=20))
    assert_refused(train("distill", check=False, teacher_model_path=short), "--teacher_model_path", "context")
    assert_refused(train("distill", check=False, num_generations=1), "a reward needs --num_generations")


def test_kto_refuses_what_it_would_get_wrong(train, tmp_path):
    data = write_rows(tmp_path / "stars.jsonl", [dict(prompt="e", completion="a", label=stars) for stars in (1, 5)])
    assert_refused(train("kto", check=False, dataset_name=data), "row 2", "`label` must be true or false")
    pairs = write_rows(tmp_path / "pairs.jsonl", [dict(prompt="e", chosen="a", rejected="c", label=0)])
    assert_refused(train("kto", check=False, dataset_name=pairs), "row 1", "not a pair")
    (tmp_path / "pairs.csv").write_text("prompt,chosen,rejected,label\ne,a,c,0\n")
    assert_refused(train("kto", check=False, dataset_name=tmp_path / "pairs.csv"), "row 1", "not a pair")
    assert_refused(train("kto", check=False, undesirable_weight=-1), "--undesirable_weight")
    assert_refused(train("kto", check=False, per_device_train_batch_size=1), "2 rows or more")
    assert_refused(train("kto", check=False, precompute_ref_log_probs=True), "--precompute_ref_log_probs")


@pytest.mark.parametrize(
    "function, cause", [("one_more", "a number for each of"), ("by_index", "a list"), ("not_finite", "gave [nan")]
)
def test_a_bad_process_reward_stops_the_run(function, cause, train, files):
    result = train("process_rewards", check=False, process_reward_fn=f"{files}/functions.py:{function}")
    assert_refused(result, "--process_reward_fn, for row", cause)


def test_the_patches_are_remade_after_a_script_has_changed(tmp_path):
    (tmp_path / "examples").mkdir()
    script, patch = tmp_path / "dpo.py", tmp_path / "examples/simpo.patch"
    shutil.copy(ROOT / "examples/simpo.patch", patch)
    header, original = patch.read_text().partition("\n--- ")[0], (ROOT / "dpo.py").read_text()
    patched = apply("simpo", ROOT, tmp_path).read_text()

    nearby = "max_steps: int", "most_steps: int"
    script.write_text(original.replace(*nearby))
    with pytest.raises(AssertionError, match="remake_patches"):
        apply("simpo", tmp_path, tmp_path)
    tool("remake_patches", "--folder", tmp_path)
    expected = patched.replace(*nearby)
    assert apply("simpo", tmp_path, tmp_path).read_text() == expected

    script.write_text(script.read_text().replace("beta: float = 0.05", "beta: float = 0.06"))
    before = patch.read_text()
    conflict = tool("remake_patches", "--folder", tmp_path, check=False)
    assert_refused(conflict, "simpo.patch has conflicts")
    kept = re.search(r"resolve them in (\S+),", conflict.stderr)[1]
    assert_refused(tool("remake_patches", "--folder", tmp_path, kept, check=False), "conflicts")
    assert patch.read_text() == before
    tool("remake_patches", "--folder", tmp_path, tmp_path / "simpo.py")
    assert apply("simpo", tmp_path, tmp_path).read_text() == expected
    assert patch.read_text().startswith(f"{header}\n--- ")


# ---- The edits of docs/editing.md, taken from that page ----


def snippet(heading, language):
    return re.search(rf"(?s)```{language}\n(.*?)```", section("editing", heading))[1]


def edited_as_in_the_manual(script, folder, heading):
    changes = []
    for hunk in snippet(heading, "diff").split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        changes.append((old, new))
    return edited(script, folder, *changes)


def ranks_of_the_sampled_tokens(world, folder):
    """0 for the likeliest."""
    model, encode = load(world.policy)
    ranks = set()
    for prompt, ids in notes(folder)[0]:
        logits = model(torch.tensor([encode(prompt) + ids])).logits[0, -len(ids) - 1 : -1]
        ranks.update((logits > logits[range(len(ids)), ids][:, None]).sum(1).tolist())
    return ranks


@pytest.mark.parametrize("use_vllm", [False, pytest.param(True, marks=pytest.mark.vllm)])
def test_the_manuals_top_k_samples_only_the_likeliest_tokens(use_vllm, world, files, tmp_path):
    if use_vllm:
        need("vllm")
    script = edited_as_in_the_manual("grpo", tmp_path, "Another way to sample")
    flags = world.flags("grpo", **NO_REWARD | ONE_UPDATE) | dict(reward_fn=f"{files}/functions.py:length", top_k=3)
    flags |= dict(use_vllm=use_vllm, vllm_gpu_memory_utilization=0.1)
    env = {"NOTES": str(tmp_path / "notes.jsonl"), "VLLM_CPU_KVCACHE_SPACE": "1"}
    run(script, tmp_path / "out", flags, env=env)
    assert ranks_of_the_sampled_tokens(world, tmp_path) == {0, 1, 2}
    if use_vllm:
        cooler = run(script, tmp_path / "cooler", flags | dict(temperature=0.7), env=env, check=False)
        assert cooler.code == 1 and "vLLM is off by" in cooler.stderr


def broken_and_unbroken(script, folder, flags, engine=None):
    """Two updates and a resume for two more, and then four updates on one process."""
    flags = flags | dict(save_steps=1, eval_dataset_name=None)
    layout = dict(per_device_train_batch_size=4) if engine else {}
    run(script, folder / "broken", flags | layout | dict(total_episodes=32), engine)
    resumed = run(script, folder / "broken", flags | layout | dict(resume=True), engine)
    assert "resuming from" in resumed.stdout
    return resumed, run(script, folder / "unbroken", flags)


def test_the_manuals_kl_controller_survives_a_resume(world, tmp_path):
    script = edited_as_in_the_manual("grpo", tmp_path, "State that survives a resume")
    resumed, unbroken = broken_and_unbroken(script, tmp_path, world.flags("grpo"))
    assert_same_run(resumed, unbroken)
    kls = np.array(resumed.metric("train/objective/kl"))
    betas = 0.04 * np.cumprod([1, *np.where(kls > 1, 1.5, 1 / 1.5)[:-1]])
    assert resumed.metric("train/objective/non_score_reward") == pytest.approx(-betas * kls, rel=1e-4, abs=1e-7)


@pytest.mark.parametrize(("lora_r", "engine"), [(0, None), (4, None), slow(0, "zero3"), slow(4, "zero3")])
def test_the_manuals_moving_reference_follows_the_policy_and_resumes(lora_r, engine, world, tmp_path):
    script = edited_as_in_the_manual("grpo", tmp_path, "A second model that changes")
    resumed, unbroken = broken_and_unbroken(script, tmp_path, world.flags("grpo", lora_r=lora_r), engine)
    assert_same_run(resumed, unbroken)
    before, after = [torch.load(resumed.folder / f"checkpoint-{step}/custom_checkpoint_0.pkl") for step in (3, 4)]
    for name, weight in resumed.weights.items():
        expected = 0.9 * before[f"model.{name}"] + 0.1 * weight
        torch.testing.assert_close(after[f"model.{name}"], expected, rtol=0, atol=1e-6)


def test_the_manuals_two_ways_to_tokenize_give_the_templates_run(world, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(world.policy, "runs/sft")
    rows = [dict(prompt=row["prompt"], completion=row["completion"]) for row in world.rows]
    flags = world.flags("sft", dataset_name=write_rows(tmp_path / "rows.jsonl", rows), eval_dataset_name=None)
    by_hand = [row | dict(prompt=f"question: {row['prompt']}\nanswer:") for row in rows]
    expected = run("sft", tmp_path / "a", flags | dict(dataset_name=write_rows(tmp_path / "by_hand.jsonl", by_hand)))

    script = edited_as_in_the_manual("sft", tmp_path, "Another way to tokenize")
    assert_same_run(run(script, tmp_path / "b", flags), expected)
    exec(snippet("Another way to tokenize", "python"), {})
    assert_same_run(run("sft", tmp_path / "c", flags | dict(dataset_name=tmp_path / "tokenized.jsonl")), expected)
