"""tools/rerun.py: a folder or a wandb page gives the same weights again, and a stranger's values stay values."""

import csv
import http.server
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from helpers import GPU, ROOT, SCRIPTS, assert_refused, edited, run, section
from history import released
from rerun_support import ECHO, bash, echo_record, echo_run, echoed, rerun, sha256
from run_support import contents
from test_hub import READ_THE_VARIABLES
from tiny import save
from wandb_server import Logged, serving

from tools.past_runs.launch import Layout, same_batch
from tools.past_runs.scripts import flags_in

pytestmark = pytest.mark.skipif(GPU, reason="it compares runs on a CPU")

EDITS = (
    ("    seed: int = 1", "    advantage_cap: float = 10.0\n    seed: int = 1"),
    ("group_advantages(args.loss_type, ", "args.advantage_cap * group_advantages(args.loss_type, "),
)
REWARD = """
def early_letters(completions, **columns):
    return [float(sum(letter in "abcdefgh" for letter in text)) for text in completions]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("wandb")) as running:
        yield running


@pytest.fixture(scope="module")
def original(world, server, tmp_path_factory):
    """An edited grpo.py with its own reward file, which logged to wandb. Both files are gone, and the run has moved."""
    home = tmp_path_factory.mktemp("author")
    script = edited("grpo", home / "code", *EDITS)
    (home / "code/marks.py").write_text(REWARD)
    flags = world.flags("grpo", reward_fn=f"{home}/code/marks.py:early_letters", reward_model_path=None)
    flags |= dict(advantage_cap=0.25, seed=3, total_episodes=32, report_to="wandb")
    result = run(script, home / "out", flags, env=server.env | {"WANDB_SAVE_CODE": "true"})
    shutil.rmtree(home / "code")
    result.folder = result.folder.rename(home / "moved")
    assert min(result.metric("train/grad_norm")) > 0
    return result


def assert_same_weights(new, old, tolerance=0):
    torch.testing.assert_close(new.weights, old.weights, rtol=0, atol=tolerance)
    assert new.metric("train/grad_norm") == pytest.approx(old.metric("train/grad_norm"), rel=1e-4)


# ---- The same weights ------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(("processes", "tolerance"), [(1, 0), (2, 1e-5)])
def test_a_moved_run_of_an_edited_script_gives_the_same_weights(processes, tolerance, original, tmp_path):
    printed = rerun(original.folder, tmp_path / "my rerun", "--num_processes", processes).stdout
    assert "lacks:" not in printed and printed.count("differs:") == processes - 1
    assert "author's code" in printed and not (tmp_path / "my rerun/runs").exists()
    new = bash(tmp_path / "my rerun", seed=3)
    assert_same_weights(new, original, tolerance)
    assert (new.args["world_size"], new.args["batch_size"], new.args["report_to"]) == (processes, 16, "none")


def test_the_manuals_way_from_a_wandb_link_to_one_figure(original, server, tmp_path):
    page = section("runs", "Reproducing a run")
    commands = [line for line in re.findall(r"(?m)^\$ (.*)", page) if "3f9c2a71b04e" in line or line.endswith("run.sh")]
    assert [command.split()[1] for command in commands] == ["tools/rerun.py", "again/run.sh", "-m"]
    (tmp_path / "tools").symlink_to(ROOT / "tools")
    env = os.environ | server.env | dict(PYTHONPATH=str(ROOT))
    env["PATH"] = os.path.dirname(sys.executable) + os.pathsep + env["PATH"]
    for command in commands:
        words = shlex.split(command.replace("3f9c2a71b04e", original.args["run_id"]))
        done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-5000:]

    weights = "model.safetensors"
    assert (tmp_path / "again/runs/seed-3" / weights).read_bytes() == (original.folder / weights).read_bytes()
    assert "They have the same settings and seeds." in done.stdout
    assert re.search(r"train/objective/scores\W+2\W+([\d.]+)\W+\1\W+\+0 ", done.stdout)
    assert (tmp_path / "report/train_objective_scores.png").exists()
    assert list(server.runs) == [original.args["run_id"]]


def test_a_run_on_wandb_gives_the_same_weights_on_two_processes(original, server, tmp_path):
    rerun(server.source(original.args["run_id"]), tmp_path / "again", "--num_processes", 2, env=server.env)
    assert_same_weights(bash(tmp_path / "again", seed=3), original, tolerance=1e-5)


def test_data_that_needs_the_converter_and_a_second_seed(world, tmp_path):
    with open(tmp_path / "rows.csv", "w") as file:
        csv.writer(file).writerows([["prompt", "completion"], *([row["prompt"], row["chosen"]] for row in world.rows)])
    flags = world.flags("sft", dataset_name=tmp_path / "rows.csv", eval_dataset_name=None, max_steps=2)
    run("sft", tmp_path / "first", flags)
    rerun(tmp_path / "first", tmp_path / "again")
    (tmp_path / "hidden/onefile_rlhf").mkdir(parents=True)  # in place of the installed package
    (tmp_path / "hidden/onefile_rlhf/__init__.py").touch()
    new = bash(tmp_path / "again", "--seed", 2, seed=2, env={"PYTHONPATH": str(tmp_path / "hidden")})
    assert_same_weights(new, run("sft", tmp_path / "second", flags | dict(seed=2)))


def test_a_run_of_the_last_release_works_as_far_as_its_record_allows(world, server, tmp_path):
    """It kept its script in its folder and not on wandb, and of its reward file only a hash."""
    (tmp_path / "rloo.py").write_text(released("2f3e065", "rloo"))
    (tmp_path / "marks.py").write_text(REWARD)
    flags = world.flags("rloo", reward_fn=f"{tmp_path}/marks.py:early_letters", total_episodes=32)
    old = run(tmp_path / "rloo.py", tmp_path / "old", flags)
    printed = rerun(old.folder, tmp_path / "again").stdout
    assert "lacks:" not in printed and "differs:" not in printed
    assert (tmp_path / "again/rloo.py").read_text() == released("2f3e065", "rloo")

    (tmp_path / "marks.py").write_text(REWARD + "# edited")
    assert_same_weights(bash(tmp_path / "again"), old)

    with serving(tmp_path) as other:
        other.runs["old"] = Logged(old.args, state="finished")
        printed = rerun(other.source("old"), tmp_path / "from wandb", env=other.env).stdout
    assert "git show 2f3e065:rloo.py" in printed
    assert re.search(r"lacks: \S+marks.py was not kept.*Put its author's file at functions/1/marks.py", printed)
    (tmp_path / "from wandb/functions/1").mkdir(parents=True)
    (tmp_path / "from wandb/functions/1/marks.py").write_text(REWARD)
    assert_same_weights(bash(tmp_path / "from wandb"), old, tolerance=1e-5)


# ---- A stranger's run ------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("on_wandb", [False, True])
def test_a_strangers_values_stay_values(on_wandb, tmp_path):
    home = tmp_path / "home"
    trap = f"$(touch {home}/a) `touch {home}/b` '; touch {home}/c; ' \"; touch {home}/d; \"\ntouch {home}/e # \\"
    values = dict(model_name_or_path=trap, dataset_name="{command} $HOME * ~ \x1b[2J", eos_token="--push_to_hub")
    values |= dict(stop_strings=["--resume", trap, "", "'"], reward_weights=[-1.0, -1e-06])
    record = values | dict(command="../../x.py", output_dir=trap, versions={"torch": trap}, device=trap)
    record |= dict(reward_fn="../x.py:f,../../$(touch g)'.py:g", env_fn="/x/../../../y.py:h")
    record |= {"functions": {"../x.py": "../x.py", "/x/../../../y.py": "functions/1/y.py"}, f"seed {trap}": 1}
    files = {"../x.py": "# outside the run", "functions/1/y.py": "# inside", "tools/convert_data.py": "# theirs"}
    out = home / "deep/er/$(touch f)"
    home.mkdir()
    if on_wandb:
        with serving(tmp_path) as server:
            files = {name: text.encode() for name, text in (files | {"echo.py": ECHO}).items()}
            server.runs["x"] = Logged(echo_record(**record), files, state="finished")
            printed = rerun(server.source("x"), out, env=server.env).stdout
    else:
        printed = rerun(echo_run(tmp_path / "theirs/run", files, **record), out).stdout
    assert not list(tmp_path.rglob("*.ran")) and "\x1b" not in printed and "\ntouch" not in printed
    assert "lacks: ../x.py was not kept" in printed

    given = echoed(out)
    assert {name: given[name] for name in values} == values
    assert given["reward_fn"] == f"{out}/functions/1/x.py:f,{out}/functions/2/$(touch g)'.py:g"
    assert given["env_fn"] == f"{out}/functions/3/y.py:h"
    assert (given["push_to_hub"], given["resume"]) == (False, False)
    assert all(path.is_relative_to(out) for path in home.rglob("*") if path.is_file())
    written = {name for name in contents(out) if not name.startswith("tools/")}
    assert written == {"run.sh", "echo.py", "echo.ran", "functions/3/y.py"}
    assert (out / "tools/convert_data.py").read_text() == (ROOT / "tools/convert_data.py").read_text()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(stop_strings=["a", "--push_to_hub"]), ["--stop_strings", "cannot be given"]),
        (dict(seed="1}$(touch x)"), ["no valid seed"]),
        (dict(zero_stage="2; touch x"), ["no valid zero_stage"]),
        (dict(bf16=False, dtype="$(touch x)"), ["precision"]),
        (dict(reward_fn="../../x:f"), ["neither a Python file nor a module"]),
        (dict(format_version=3), ["format 3"]),
        (dict(script_sha256="0" * 64), ["echo.py", "--script"]),
    ],
)
def test_a_record_that_cannot_be_repeated_is_refused(changes, words, tmp_path):
    assert_refused(rerun(echo_run(tmp_path / "run", **changes), tmp_path / "out", check=False), *words)
    assert not (tmp_path / "out").exists()


def test_bad_arguments_are_refused(server, tmp_path):
    folder = echo_run(tmp_path / "run")
    out = tmp_path / "out"
    assert_refused(rerun(tmp_path / "typo", out, check=False), "neither a folder")
    assert_refused(rerun(tmp_path, out, check=False), "no args.json")
    assert_refused(rerun(folder, folder, check=False), "in use")
    assert_refused(rerun(folder, out, "--num_processes", 5, check=False), "must divide the 24 rows")
    assert_refused(rerun("wandb:ada/rlhf", out, env=server.env, check=False), "ENTITY/PROJECT/")
    assert_refused(rerun(server.source("typo"), out, env=server.env, check=False), "Could not find run")
    assert not out.exists()


# ---- run.sh ----------------------------------------------------------------------------------------------------------


def test_nothing_is_published_or_resumed_unless_asked(tmp_path):
    folder = echo_run(tmp_path / "run", dtype="torch.bfloat16", reward_fn="a.py:f", env_fn="./a.py:g")
    out = tmp_path / "out"
    rerun(folder, out)
    given = echoed(out)
    assert given["output_dir"] == f"{out}/runs/seed-7" and given["bf16"] and given["stop_strings"] == []
    assert [given[name] for name in ("resume", "push_to_hub", "report_to")] == [False, False, "none"]
    assert given["run_name"] is None and given["hub_model_id"] is None
    assert (given["reward_fn"], given["env_fn"]) == (f"{out}/functions/1/a.py:f", f"{out}/functions/1/a.py:g")

    asked = echoed(out, "--resume", "--report_to", "wandb", "--seed=2", "--reward_fn", "mine.py:f")
    assert asked == given | dict(
        resume=True, report_to="wandb", seed=2, output_dir=f"{out}/runs/seed-2", reward_fn="mine.py:f"
    )


@pytest.mark.parametrize(
    ("asked", "devices", "layout"),
    [(None, 1, (1, 4, 6)), (None, 5, (4, 3, 2)), (None, 8, (8, 3, 1)), (None, 64, (24, 1, 1)), (3, 8, (3, 4, 2))],
)
def test_24_rows_a_step_on_other_processes(asked, devices, layout):
    assert same_batch(echo_record(), asked, devices) == Layout(*layout)


def test_zero_is_kept_on_several_processes(tmp_path):
    folder = echo_run(tmp_path / "run", zero_stage=3, dtype="torch.bfloat16")
    rerun(folder, tmp_path / "two", "--num_processes", 2)
    launcher = re.search("exec (.*)", (tmp_path / "two/run.sh").read_text())[1]
    assert launcher.startswith("accelerate launch --use_deepspeed --zero_stage 3 --num_processes 2 ")
    assert "--mixed_precision bf16" in launcher
    assert "ZeRO-3, which one process does without" in rerun(folder, tmp_path / "one").stdout


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_flags_read_from_a_scripts_text_are_its_own(script):
    declared = __import__(script).Args.__dataclass_fields__.values()
    expected = {each.name: each for each in declared if each.init}
    flags = flags_in(ROOT / f"{script}.py")
    assert list(flags) == list(expected)
    for name in flags.keys() - {"model_name_or_path", "dataset_name"}:
        assert flags[name].default == json.loads(json.dumps(expected[name].default, default=str))
        assert flags[name].is_switch == (expected[name].type is bool)


def test_a_group_runs_in_order_and_each_run_takes_the_new_model_of_the_one_before(tmp_path):
    files = {"echo.py": ECHO.encode()}
    first = echo_record(output_dir="runs/sft", seed=1)
    second = echo_record(output_dir="runs/ppo", seed=2, model_name_or_path="./runs/sft/checkpoint-4")
    out = tmp_path / "out"
    with serving(tmp_path) as server:
        server.runs["a"] = Logged(first, files, group="tldr", state="finished")
        server.runs["b"] = Logged(second, files, group="tldr", state="crashed")
        server.runs["c"] = Logged({"judge": "x"}, group="tldr", state="finished")
        server.runs["d"] = Logged(second, files, group="tldr", state="finished")
        server.runs["e"] = Logged(second, files, group="other", state="finished")
        printed = rerun(server.source("tldr"), out, env=server.env).stdout
    assert "left out 'b': it is crashed" in printed and "left out 'c'" in printed and "checkpoint-4" not in printed
    for flags, seeds in ([], [1, 2]), (["--seed", 5], [5, 5]):
        sft, ppo = map(json.loads, bash(out, *flags).stdout.splitlines())
        assert [sft["seed"], ppo["seed"]] == seeds
        assert sft["output_dir"] == f"{out}/1-echo/runs/seed-{seeds[0]}"
        assert os.path.normpath(ppo["model_name_or_path"]) == f"{sft['output_dir']}/checkpoint-4"


# ---- What is lacking, and what differs -------------------------------------------------------------------------------


class NewestCommit(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"id": self.path.removeprefix("/api/models/"), "sha": "b" * 40}).encode())


@pytest.mark.parametrize(("commit", "has_moved"), [("a" * 40, True), ("b" * 40, False)])
def test_the_policy_is_pinned_and_another_models_commit_is_compared(commit, has_moved, tmp_path):
    record = dict(model_name_or_path="ada/sft", model_revision="main", reward_model_path="ada/rm")
    record["commits"] = dict(model_name_or_path="c" * 40, reward_model_path=commit)
    with http.server.HTTPServer(("127.0.0.1", 0), NewestCommit) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = dict(HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=str(tmp_path), HF_HUB_OFFLINE="0")
        env |= dict(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
        result = rerun(echo_run(tmp_path / "run", **record), tmp_path / "out", env=env, before=READ_THE_VARIABLES)
        hub.shutdown()
    assert ("ada/rm" in result.stdout) == has_moved
    assert (f"was at commit {commit}, and the hub now has {'b' * 40}" in result.stdout) == has_moved
    assert echoed(tmp_path / "out")["model_revision"] == "c" * 40


def test_it_says_what_is_lacking_and_what_differs(tmp_path):
    marks = "import helpers_of_ada\n"
    record = dict(model_name_or_path=str(save(tmp_path / "sft")), model_name_or_path_fingerprint="00000000")
    record |= dict(reward_model_path="runs/rm", reward_model_path_fingerprint="11111111", device="NVIDIA H100")
    record |= dict(versions={"torch": "1.0+cu90"}, reward_fn="graders.marks:f,trl.rewards:g")
    record["functions"] = {"graders.marks": "functions/1/marks.py", "trl.rewards": "functions/2/__init__.py"}
    files = {"functions/1/marks.py": marks, "functions/2/__init__.py": "", "earlier/0-echo.py": ""}
    folder = echo_run(tmp_path / "run", files, reward_fn_sha256=sha256(marks), **record)
    (tmp_path / "other.py").write_text(ECHO.replace("    seed:", "    bonus: int = 0\n    seed:"))
    printed = rerun(folder, tmp_path / "out", "--script", tmp_path / "other.py").stdout
    for line in (
        "lacks: /theirs/rows.jsonl was on its author's machine",
        "lacks: runs/rm was on its author's machine",
        "lacks: functions/1/marks.py imports helpers_of_ada",
        "sft has other weights here",
        "differs: torch was 1.0+cu90, and is 2.",
        "differs: The device was NVIDIA H100, and is cpu here",
        "other.py is not the text that made the run",
        "does not record --bonus",
        "differs: The module trl.rewards is imported from this machine",
        "edited while it ran",
    ):
        assert line in printed
    assert echoed(tmp_path / "out")["reward_fn"] == f"{tmp_path}/out/functions/1/marks.py:f,trl.rewards:g"


def test_it_works_installed(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    words = [sys.executable, "-m", "onefile_rlhf.tools.rerun", echo_run(tmp_path / "run"), "--out", "again"]
    subprocess.run(words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert echoed(tmp_path / "again")["seed"] == 7
    assert (tmp_path / "again/tools/conversion/request.py").exists()
