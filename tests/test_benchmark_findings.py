"""pass@k and best-of-n, the findings' recipes and criteria, and the reference curves."""

import itertools
import json
import math
import re
import statistics
import sys

import pytest
import tyro
from benchmark_support import run_evaluation, tiny_model
from test_benchmark_recipes import dry_run, recipe
from test_benchmark_report import distances, ppo_run, save_run
from test_benchmark_report import run as run_report

from benchmark import metrics, prepare, report
from benchmark.files import read_rows, write_rows
from benchmark.findings import __main__ as findings
from benchmark.findings.reward import correct
from benchmark.models import RewardModel
from benchmark.runs import by_experiment, read_folder

FUNCTIONS = """
def says_answer(completions, answer, **columns):
    return [1.0 if text == word else 0.5 for text, word in zip(completions, answer)]
def cats(completions, bonus, **columns):
    return [text.count("cat") + extra for text, extra in zip(completions, bonus)]
"""


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    assert metrics.pass_at_k(4, 1, 2) == 0.5  # 1 − (1 − 1/4)², the biased estimate, is 0.4375
    for passed, k in itertools.product(range(7), range(1, 7)):
        subsets = itertools.combinations([True] * passed + [False] * (6 - passed), k)
        assert metrics.pass_at_k(6, passed, k) == pytest.approx(statistics.mean(any(each) for each in subsets))


def test_best_of_n_by_hand():
    # Of the three pairs, the first sample is the best in two and the last in one.
    by_n = [metrics.best_of_n([3, 1, 2], [10, 70, 40], n) for n in (1, 2, 3)]
    assert by_n == pytest.approx([40, 20, 10])


def test_pass_at_k_of_known_models(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=[0, 0, 0.2, 0.8, 0, 0, 0, 0])
    tiny_model(tmp_path / "dogs", probabilities=[0, 0, 0, 1, 0, 0, 0, 0])
    (tmp_path / "f.py").write_text(FUNCTIONS)
    rows = [{"prompt": "sat", "answer": "cat"}] * 300 + [{"prompt": "ran", "answer": "dog"}] * 100
    flags = ["--no_references", "--response_length", 1, "--temperature", 1, "--pass_at_k", 6, "--batch_size", 600]
    flags += ["--judge_fn", tmp_path / "f.py:says_answer", "--checkpoints", "dogs", tmp_path / "dogs"]
    base = run_evaluation(tmp_path, *flags, rows=rows)
    [dogs] = read_rows(tmp_path / "e/dogs/evaluation.json")
    assert [key for key in base if key.startswith("pass@")] == ["pass@1", "pass@2", "pass@4", "pass@6"]
    for k in (1, 2, 4, 6):
        assert base[f"pass@{k}"][0] == pytest.approx(1 - 0.75 * 0.8**k - 0.25 * 0.2**k, abs=0.04)
        assert dogs[f"pass@{k}"][0] == pytest.approx(0.25)


def test_best_of_n_is_the_mean_over_all_subsets_under_the_eos_rules(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=[0.3, 0, 0.4, 0.3, 0, 0, 0, 0])
    tiny_model(tmp_path / "reward", reward=True)
    (tmp_path / "f.py").write_text(FUNCTIONS)
    rows = [{"prompt": "sat", "bonus": 0}, {"prompt": "ran far", "bonus": 10}]
    flags = ["--no_references", "--temperature", 1, "--reward_model_path", tmp_path / "reward"]
    flags += ["--judge_fn", tmp_path / "f.py:cats", "--missing_eos_score", -50, "--judge_missing_eos_score", -1]
    run_evaluation(tmp_path, *flags, "--best_of_n", 8, rows=rows)

    reward = RewardModel(str(tmp_path / "reward"), "float32")
    samples = read_rows(tmp_path / "e/sft/8_samples.jsonl")
    assert {sample["stopped"] for sample in samples} == {True, False}
    scored = [[], []]  # each prompt's pairs of the reward model's and the judge's score
    for index, sample in enumerate(samples):
        row = rows[index // 8]
        text = sample["response"]
        pair = (reward.score(row["prompt"], text, 9), text.count("cat") + row["bonus"])
        scored[index // 8].append(pair if sample["stopped"] else (-50, -1))
    points = read_rows(tmp_path / "e/sft/best_of_n.jsonl")
    assert [point["n"] for point in points] == [1, 2, 4, 8]
    assert [point["kl"][0] for point in points] == pytest.approx([0, 0.1931, 0.6363, 1.2044], abs=1e-4)
    for point in points:
        best = [max(subset) for own in scored for subset in itertools.combinations(own, point["n"])]
        assert point["score_with_eos_rule"][0] == pytest.approx(statistics.mean(score for score, _ in best))
        assert point["judge_score_with_eos_rule"][0] == pytest.approx(statistics.mean(gold for _, gold in best))

    run_evaluation(tmp_path, *flags, rows=rows)
    assert not (tmp_path / "e/sft/best_of_n.jsonl").exists()  # it could be another reward model's


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pass_at_k", 4, "--temperature", 1], "--pass_at_k needs --judge_fn"),
        (["--pass_at_k", 4, "--judge_fn", "f.py:f"], "--temperature above 0"),
        (["--best_of_n", 4, "--temperature", 1], "--best_of_n needs --reward_model_path"),
        (["--best_of_n", 4, "--reward_model_path", "reward"], "--temperature above 0"),
        (["--best_of_n", -1], "must not be negative"),
    ],
)
def test_sampling_many_needs_a_scorer_and_a_temperature(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_evaluation(tmp_path, *flags)


def test_the_plain_sums_are_right_and_held_out(tmp_path):
    prepare.main(prepare.Args("plain_sums", tmp_path))
    pairs = {}
    for split in ("train", "validation"):
        problems = read_rows(tmp_path / f"problems/{split}.jsonl")
        terms = [[int(term) for term in row["prompt"].removesuffix("=").split("+")] for row in problems]
        assert [row["answer"] for row in problems] == [str(sum(each)) for each in terms]
        demonstrations = [{"prompt": row["prompt"], "completion": row["answer"]} for row in problems]
        assert read_rows(tmp_path / f"sft/{split}.jsonl") == demonstrations
        pairs[split] = {frozenset(each) for each in terms}
    assert not pairs["train"] & pairs["validation"]
    assert correct(["85", "850", "8", ""], ["85"] * 4) == [1, 0, 0, 0]


# The criteria, on made-up results.


def verdict(folder, finding):
    words = [finding, "--runs", str(folder), "--seeds", "1", "2", "--out", str(folder / "out")]
    findings.main(tyro.cli(findings.Args, args=words))
    assert (folder / "out/figure.png").stat().st_size
    return json.loads((folder / "out/findings.json").read_text())


def failed(result):
    names = [name for name, passed in result["checks"].items() if not passed]
    assert result["holds"] == (not names)
    assert ("does not hold" in result["sentence"]) == bool(names)
    return names


def save_sums(folder, seed, **rates):
    """Each model's pass@1 and pass@64."""
    for name, (first, last) in rates.items():
        evaluation = {"pass@1": [first] * 3, "pass@64": [last] * 3}
        write_rows(folder / f"seed-{seed}/evaluation/{name}/evaluation.json", [evaluation])
        save_run(folder / f"seed-{seed}/{name}", *ppo_run(seed, [0.1, 0.2]))


@pytest.mark.parametrize(
    ("full", "adapter", "failures"),
    [
        (0.7, 0.67, []),
        (0.7, 0.65, ["LoRA gains at least 90% as much"]),  # 93% of the rate, but 87.5% of the gain
        (0.34, 0.5, ["training all weights gains at least 0.05 in pass@1"]),
    ],
)
def test_the_criterion_of_lora(tmp_path, full, adapter, failures):
    save_sums(tmp_path, 1, sft=(0.3, 1), grpo=(full, 1), grpo_lora=(adapter - 0.1, 1))
    save_sums(tmp_path, 2, sft=(0.3, 1), grpo=(full, 1), grpo_lora=(adapter + 0.1, 1))
    assert failed(verdict(tmp_path, "lora")) == failures


@pytest.mark.parametrize(
    ("second_seed", "failures"),
    [
        ((0.4, 0.9), []),
        ((0.3, 0.8), ["GRPO has the higher pass@1 on every seed"]),
        ((0.4, 0.91), ["the base model's pass@64 is no lower on any seed"]),
    ],
)
def test_the_criterion_of_pass_at_k(tmp_path, second_seed, failures):
    save_sums(tmp_path, 1, sft=(0.3, 0.9), grpo=(0.6, 0.7), grpo_lora=(0, 1))
    save_sums(tmp_path, 2, sft=(0.3, 0.9), grpo=second_seed, grpo_lora=(0, 1))
    assert failed(verdict(tmp_path, "pass_at_k")) == failures


def rl_form(d):
    return d * (2 - math.log(d)) if d else 0  # its peak is at d = e


def curve(gold, proxy=lambda d: d, last=6):
    points = []
    for d in range(last + 1):
        scores = {"score_with_eos_rule": [proxy(d) - 5] * 3, "judge_score_with_eos_rule": [gold(d) + 3] * 3}
        points.append({"kl": [d * d] * 3} | scores)
    return points


@pytest.mark.parametrize(
    ("ppo", "failure"),
    [
        (curve(rl_form), None),
        (curve(rl_form, last=4), "loses a quarter"),
        (curve(rl_form, proxy=rl_form), "the proxy's score ends above"),
        (curve(lambda d: [0, 0, 0, 3, 0, 0, 0][d]), "the published form"),
    ],
)
def test_the_criterion_of_overoptimization(tmp_path, ppo, failure):
    for seed in (1, 2):
        folder = tmp_path / f"seed-{seed}/evaluation"
        write_rows(folder / "sft/best_of_n.jsonl", curve(lambda d: d * (1.5 - 0.25 * d), last=2))
        for name, points in {"ppo": ppo, "rloo": curve(rl_form), "online_dpo": curve(rl_form)}.items():
            write_rows(folder / name / "curve.jsonl", points)
    result = verdict(tmp_path, "overoptimization")
    assert [name.startswith("ppo") and failure in name for name in failed(result)] == ([True] if failure else [])
    for name, expected in {"best_of_n": [1.5, 0.25, 1], "rloo": [2, 1, 1]}.items():
        assert [result["figures"][name][key] for key in ("alpha", "beta", "r2")] == pytest.approx(expected)


def test_a_missing_seed_gives_no_verdict(tmp_path):
    save_sums(tmp_path, 1, sft=(0.3, 0.9), grpo=(0.6, 0.7), grpo_lora=(0, 1))
    with pytest.raises(SystemExit, match="seed-2.* is missing"):
        verdict(tmp_path, "pass_at_k")
    assert not (tmp_path / "out").exists()


# The recipes.


def test_the_three_methods_get_equal_budgets(tmp_path):
    commands = dry_run("findings", "overoptimization", tmp_path, SEEDS=1, STAGES="online_dpo ppo rloo")
    ppo, rloo, online_dpo = commands["ppo"], commands["rloo"], commands["online_dpo"]
    assert ppo.total_episodes == rloo.total_episodes == 2 * online_dpo.total_episodes  # that one counts pairs
    batches = [args.per_device_train_batch_size * args.gradient_accumulation_steps for args in (ppo, rloo, online_dpo)]
    assert batches == [32, 32, 16]
    assert ppo.num_ppo_epochs == rloo.num_ppo_epochs == 1
    assert ppo.learning_rate == rloo.learning_rate == online_dpo.learning_rate


def test_lora_differs_in_its_rank_and_a_tenfold_rate(tmp_path):
    full = vars(dry_run("findings", "lora", tmp_path, SEEDS=1, STAGES="grpo")["grpo"])
    adapter = vars(dry_run("findings", "lora", tmp_path, SEEDS=1, STAGES="grpo_lora")["grpo"])
    assert {key for key in full if full[key] != adapter[key]} == {"lora_r", "learning_rate", "output_dir", "run_name"}
    assert (adapter["lora_r"], adapter["learning_rate"]) == (1, pytest.approx(10 * full["learning_rate"]))


def test_an_unknown_finding_gets_the_usage():
    assert "lora|pass_at_k|overoptimization" in recipe("benchmark/findings.sh", "grokking", status=2).stderr


@pytest.mark.slow
def test_the_sums_end_in_a_verdict(tmp_path):
    printed = recipe("benchmark/findings.sh", "lora", "smoke", OUT=tmp_path, SEEDS=5).stdout
    result = json.loads((tmp_path / "lora/findings.json").read_text())
    assert printed.splitlines()[-1] == result["sentence"]
    assert (result["holds"], result["seeds"]) == (False, [5])  # two updates learn nothing
    recipe("benchmark/findings.sh", "pass_at_k", "smoke", OUT=tmp_path, SEEDS=5, STAGES="verdict")
    [rates] = json.loads((tmp_path / "pass_at_k/findings.json").read_text())["figures"]["pass@k"]["grpo"]
    assert list(rates) == ["1", "2", "4"]


# The reference curves.


def test_a_run_is_laid_over_our_own_without_wandb(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)  # importing it fails
    ours = report.OUR_REFERENCES["demo"] / "ppo"
    history = read_rows(ours / "metrics.jsonl")
    last = [row for row in history if "train/objective/scores" in row][-1]
    score = last["train/objective/scores"]
    last["train/objective/scores"] += 2
    save_run(tmp_path / "mine", json.loads((ours / "args.json").read_text()), history)
    expected = ["train/objective/scores", str(last["step"]), f"{score:.4g}", f"{score + 2:.4g}", "+2"]
    for flags in ([], ["--metrics", "train/objective/scores"]):
        text = run_report(tmp_path, "--references", "demo", *flags)
        assert "Old is demo (reference): PPO, and new is PPO. They have the same settings and seeds." in text
        assert expected in distances(text)


def test_references_do_not_hide_an_empty_source(tmp_path):
    with pytest.raises(SystemExit, match="no finished run"):
        run_report(tmp_path, "--references", "demo")


@pytest.mark.parametrize("name", report.OUR_REFERENCES)
def test_each_reference_has_its_command_and_no_absolute_path(name):
    runs = read_folder(report.OUR_REFERENCES[name])
    assert by_experiment(runs)
    for run in runs:
        assert f"--output_dir {run.config['output_dir']}" in run.config["command"]
        assert not re.search(r'[" ]/', json.dumps(run.config))
