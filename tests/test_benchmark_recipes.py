import importlib
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tyro
from accelerate.commands.launch import launch_command_parser
from benchmark_support import ROOT, made_up_data
from helpers import assert_refused, run_command

from benchmark.files import read_rows, write_rows
from benchmark.published import WIN_RATES

SCRIPTS = ["sft", "reward_model", "dpo", "online_dpo", "ppo", "rloo"]
# Script -> rows in the public training set, global batch, updates. A short last batch is an update too.
PUBLISHED = {
    "tldr": {
        "sft": (116_722, 128, 912),
        "reward_model": (92_858, 64, 1_451),
        "dpo": (92_858, 64, 1_451),
        "online_dpo": (116_722, 128, 2_735),
        "ppo": (116_722, 512, 1_953),
        "rloo": (116_722, 4_096, 244),
    },
    "hh": {
        "sft": (160_800, 64, 2_513),
        "reward_model": (160_800, 64, 2_513),  # ours
        "dpo": (160_800, 64, 2_513),
        "online_dpo": (160_800, 128, 786),  # ours
        "ppo": (160_800, 512, 393),  # ours
        "rloo": (160_800, 512, 393),
    },
    "ultrafeedback": {
        "reward_model": (61_440, 128, 480),
        "dpo": (61_440, 128, 480),
        "ppo": (61_440, 512, 240),
        "rloo": (61_440, 512, 240),
    },  # ours
}
GPU_PRESETS = [(task, size) for task in ("tldr", "hh") for size in ("1b", "2.8b", "6.9b")] + [("ultrafeedback", "1.5b")]


def recipe(*command, status=0, **variables):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env |= {name: str(value) for name, value in variables.items()}
    result = subprocess.run(["bash", *command], cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout[-2000:] + result.stderr[-4000:]
    return result


def dry_run(task, preset, out, **variables):
    """Each printed command as its own program parses it, by module name."""
    commands = {}
    for line in recipe(f"benchmark/{task}.sh", preset, DRY_RUN=1, OUT=out, **variables).stdout.splitlines():
        words = shlex.split(line, comments=True)
        if words[:2] == ["accelerate", "launch"]:
            launch = launch_command_parser().parse_args(words[2:])
            assert launch.cpu or (ROOT / launch.config_file).is_file()
            assert launch.num_processes == (1 if launch.cpu else variables.get("GPUS", 8))
            name, flags = launch.training_script.removesuffix(".py"), launch.training_script_args
        elif words:
            name, flags = words[2], words[3:]
        else:
            continue
        commands[name] = tyro.cli(importlib.import_module(name).Args, args=flags)
    return commands


@pytest.mark.parametrize("gpus", [1, 4, 8])
@pytest.mark.parametrize(("task", "preset"), GPU_PRESETS)
def test_gpu_presets_keep_the_published_batches_and_updates(task, preset, gpus, tmp_path):
    commands = dry_run(task, preset, tmp_path / "out", GPUS=gpus)
    assert list(commands) == ["benchmark.prepare", *PUBLISHED[task], "benchmark.evaluate", "benchmark.report"]
    for name, (rows, batch_size, updates) in PUBLISHED[task].items():
        args = commands[name]
        args.derive_sizes(gpus, rows)
        assert (args.batch_size, args.num_updates) == (batch_size, updates), name
    assert commands["benchmark.report"].published in {None, *WIN_RATES}
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("task", "preset"), [("tldr", "cpu"), ("hh", "cpu"), ("ultrafeedback", "smoke")])
def test_small_presets_follow_their_size_variables(task, preset, tmp_path):
    commands = dry_run(task, preset, tmp_path / "with space", MODEL="my/model", ROWS=48, EPISODES=64, EVAL_ROWS=3)
    for name in PUBLISHED[task]:
        commands[name].derive_sizes(1, 48)
    assert commands[next(iter(PUBLISHED[task]))].model_name_or_path == "my/model"
    assert commands["rloo"].batch_size * commands["rloo"].num_updates == 64
    assert commands["rloo"].output_dir == tmp_path / "with space/seed-44413/rloo"
    assert (commands["benchmark.prepare"].max_train_rows, commands["benchmark.evaluate"].max_samples) == (48, 3)


@pytest.mark.parametrize("task", ["tldr", "hh"])
def test_the_cpu_presets_cut_the_vocabulary_of_their_own_model(task, tmp_path):
    commands = dry_run(task, "cpu", tmp_path)
    assert commands["sft"].model_name_or_path == str(commands["benchmark.vocabulary"].out)
    assert commands["benchmark.evaluate"].max_samples >= 256


def test_the_gold_recipe_reports_on_other_posts_than_it_trains_or_tunes_on(tmp_path):
    commands = dry_run("tldr_gold", "cpu", tmp_path, VLLM=1)
    evaluation, pairs = commands["benchmark.evaluate"], commands["benchmark.gold.pairs"]
    assert (evaluation.dataset_name.name, pairs.validation.name, pairs.train.name) == ("test.jsonl",) * 2 + (
        "train.jsonl",
    )
    for name in ("online_dpo", "ppo", "rloo"):
        args = commands[name]
        args.derive_sizes(1, 2800)
        assert (args.num_updates, args.save_total_limit, args.use_vllm) == (4 * args.save_steps, 0, True)
        assert (Path(args.dataset_name).name, Path(args.eval_dataset_name).name) == ("train.jsonl", "validation.jsonl")
        for key in ("missing_eos_score", "temperature", "response_length"):
            assert getattr(args, key) == getattr(evaluation, key)
    tuning = dry_run("tldr_gold", "cpu", tmp_path, SPLIT="validation")
    assert tuning["benchmark.evaluate"].dataset_name.name == "validation.jsonl"
    assert not tuning["ppo"].use_vllm


@pytest.mark.parametrize(("preset", "multiple"), [("6.9b", 4), ("cpu", 1)])
def test_only_gpu_presets_join_their_frozen_passes(preset, multiple, tmp_path):
    commands = dry_run("tldr", preset, tmp_path)
    assert [commands[name].frozen_batch_multiple for name in ("dpo", "online_dpo", "ppo", "rloo")] == [multiple] * 4


@pytest.mark.parametrize("task", ["tldr", "hh", "ultrafeedback", "gsm8k"])
def test_gpu_presets_name_the_settings_whose_defaults_are_not_theirs(task, tmp_path):
    printed = recipe(f"benchmark/{task}.sh", "1b" if task in ("tldr", "hh") else "1.5b", DRY_RUN=1, OUT=tmp_path).stdout
    for line in (line for line in printed.splitlines() if line.startswith("accelerate")):
        needed = ["--max_prompt_length", "--response_length" if "--total_episodes" in line else "--max_length"]
        needed += ["--num_ppo_epochs", "--num_mini_batches"] * (" rloo.py" in line or " grpo.py" in line)
        needed += ["--missing_eos_"] * ("--reward_model_path" in line)
        assert all(flag in line for flag in needed), line


def test_gsm8k_trains_grpo_and_rloo_alike(tmp_path):
    commands = dry_run("gsm8k", "1.5b", tmp_path, VLLM=1)
    grpo, rloo = (vars(commands[name]) for name in ("grpo", "rloo"))
    assert (grpo["num_generations"], rloo["rloo_k"], grpo["kl_coef"], grpo["use_vllm"]) == (16, 16, 0, True)
    differing = {name for name in grpo.keys() & rloo.keys() if grpo[name] != rloo[name]}
    assert differing <= {"algorithm", "output_dir", "run_name", "cliprange_high"}


def test_a_finished_stage_stops_on_other_flags_and_names_them(world, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    shutil.copytree(world.train.parent, tmp_path / "data/sft", ignore=shutil.ignore_patterns("policy", "reward*"))
    variables = dict(OUT=tmp_path, STAGES="ppo", SFT_MODEL=world.policy, REWARD_MODEL=world.reward_model, DRY_RUN=1)

    def ppo(flags):
        """What the recipe does for this stage, less the launcher."""
        line = recipe("benchmark/hh.sh", "smoke", PPO_FLAGS=flags, **variables).stdout.splitlines()[-1]
        return line if line.startswith("#") else run_command(shlex.split(line[line.index("ppo.py") :]), check=False)

    assert ppo("--kl_coef 0.2").code == 0
    assert ppo("--kl_coef 0.2") == f"# {tmp_path}/seed-44413/ppo is finished"
    assert_refused(ppo("--kl_coef 0.3"), "kl_coef (0.2 -> 0.3)")
    assert_refused(ppo(""), "kl_coef (0.2 -> 0.1)")
    assert "is finished" in ppo("--kl_coef 0.2 --save_steps 7").stdout

    folder = tmp_path / "seed-44413/ppo"  # as if the script had been edited since
    (folder / "ppo.py").write_text("")
    write_rows(folder / "args.json", [json.loads((folder / "args.json").read_text()) | {"script_sha256": "other"}])
    assert_refused(ppo("--kl_coef 0.2"), "before ppo.py changed")


def test_other_data_flags_need_another_folder(tmp_path):
    (tmp_path / "experiment").write_text("hh 1b MODEL=m DATA= ROWS= SFT_MODEL= REWARD_MODEL= EPISODES=512\n")
    variables = dict(DRY_RUN=1, OUT=tmp_path, MODEL="m", EPISODES=512)
    recipe("benchmark/hh.sh", "1b", **variables)
    refusal = recipe("benchmark/hh.sh", "1b", status=2, DATA_FLAGS="--max_train_rows 9", **variables)
    assert "DATA_FLAGS=--max_train_rows 9" in refusal.stderr


def test_a_password_is_not_printed_and_one_machine_is_named(tmp_path):
    variables = {"EVALUATE_FLAGS": "--judge_base_url http://me:sesame@127.0.0.1/v1", "GPUS": 16}
    result = recipe("benchmark/tldr.sh", "1b", DRY_RUN=1, OUT=tmp_path, **variables)
    assert "@127.0.0.1/v1" in result.stdout and "sesame" not in result.stdout
    assert "one machine" in result.stderr


def test_published_checkpoints_stand_in_for_the_first_two_stages(tmp_path):
    commands = dry_run("tldr", "1b", tmp_path, SFT_MODEL="their/sft", REWARD_MODEL="their/reward")
    assert not {"sft", "reward_model"} & set(commands)
    assert (commands["ppo"].model_name_or_path, commands["ppo"].reward_model_path) == ("their/sft", "their/reward")
    assert commands["benchmark.evaluate"].sft_model_path == "their/sft"


def test_finished_stages_are_evaluated_and_broken_ones_resumed(tmp_path):
    write_rows(tmp_path / "seed-7/dpo/args.json", [{"finished": True}])
    write_rows(tmp_path / "seed-7/ppo/args.json", [{"seed": 7}])
    commands = dry_run("tldr", "1b", tmp_path, SEEDS=7, STAGES="ppo evaluate", PPO_FLAGS="--kl_coef 0.2")
    assert list(commands) == ["benchmark.prepare", "ppo", "benchmark.evaluate"]
    assert (commands["ppo"].resume, commands["ppo"].seed, commands["ppo"].kl_coef) == (True, 7, 0.2)
    assert list(commands["benchmark.evaluate"].checkpoints) == ["dpo", "ppo"]
    assert commands["benchmark.evaluate"].reward_model_path is None  # none was trained or named


def test_slurm_gives_each_array_task_one_seed(tmp_path):
    slurm = {"SLURM_ARRAY_TASK_ID": 1, "SLURM_GPUS_ON_NODE": 4}
    printed = recipe("benchmark/recipe.sbatch", "benchmark/tldr.sh", "1b", DRY_RUN=1, OUT=tmp_path, **slurm).stdout
    assert printed.count("--num_processes 4 ") == printed.count("--world_size 4 ") == 6
    assert printed.count("--seed ") == printed.count("--seed 55513 ") == 7


@pytest.mark.parametrize(
    ("preset", "variables", "message"),
    [
        ("3b", {}, "smoke|cpu|1b"),
        ("1b", {"GPUS": 3}, "GPUS=3"),
        ("1b", {"MICRO": 3}, "MICRO=3"),
        ("1b", {"STAGES": "sft grpo"}, "'grpo'"),
        ("1b", {"VLLM": "yes"}, "VLLM=yes"),
        ("cpu", {"EPISODES": "many"}, "EPISODES=many"),
    ],
)
def test_bad_settings_are_named(preset, variables, message, tmp_path):
    assert message in recipe("benchmark/tldr.sh", preset, status=2, DRY_RUN=1, OUT=tmp_path, **variables).stderr


@pytest.mark.slow
@pytest.mark.parametrize("task", ["tldr", "hh"])
def test_smoke_preset_end_to_end(task, tmp_path):
    variables = {"DATA": made_up_data(task, tmp_path / "raw"), "OUT": tmp_path / "out"}
    recipe(f"benchmark/{task}.sh", "smoke", **variables)
    run, report = tmp_path / "out/seed-44413", tmp_path / "out/report"
    for name in SCRIPTS:
        assert json.loads((run / name / "args.json").read_text())["finished"]
        assert [row["step"] for row in read_rows(run / name / "metrics.jsonl") if "train/seconds" in row] == [1, 2]
    for name in set(SCRIPTS) - {"reward_model"}:
        (evaluation,) = read_rows(run / "evaluation" / name / "evaluation.json")
        assert (evaluation["prompts"], evaluation["judged"]) == (4, 4)
    results = (report / "results.md").read_text()
    assert (results.count("| Reward model | 1 | 2 |"), results.count("| RLOO | 1 |")) == (1, 2)
    assert (report / "curves.png").stat().st_size and (report / "evaluation.png").stat().st_size

    again = recipe(f"benchmark/{task}.sh", "smoke", STAGES=" ".join(SCRIPTS), **variables).stdout
    assert [line.endswith(" is finished") for line in again.splitlines()] == [True] * 7
    other = recipe(f"benchmark/{task}.sh", "smoke", status=2, MODEL="another/model", **variables)
    assert "choose another OUT" in other.stderr
    other = recipe(f"benchmark/{task}.sh", "smoke", status=1, PPO_FLAGS="--kl_coef 0.7", **variables)
    assert "kl_coef (" in other.stderr and "benchmark.report" not in other.stdout


@pytest.mark.slow
def test_the_gold_recipe_end_to_end(tmp_path):
    raw, rng = made_up_data("tldr", tmp_path / "raw"), random.Random(0)
    things = "cat dog friend boss sister car job house money school party phone trip book game food".split()
    for split, count in ("train", 256), ("validation", 32):
        posts = []
        for n in range(count):
            a, b, c = rng.sample(things, 3)
            post = {"title": f"My {a}", "post": f"On {split} day {n} my {a} lost the {b} and the {c}."}
            said = " and the ".join(rng.sample([a, b, c, *things], rng.randint(1, 3)))  # so that SFT's samples differ
            posts.append(post | {"subreddit": "things", "summary": f"I lost the {said}."})
        write_rows(raw / f"posts/{split}.jsonl", posts)
    recipe("benchmark/tldr_gold.sh", "smoke", DATA=raw, OUT=tmp_path / "out")
    results = (tmp_path / "out/report/results.md").read_text()
    assert results.startswith("# TL;DR against a gold scorer") and "scorers.py:gold" in results
    assert [results.count(f"| {name} | 1 |") for name in ("DPO", "Online DPO", "PPO", "RLOO", "title")] == [2] * 4 + [1]
    assert (tmp_path / "out/report/checkpoints.png").stat().st_size
