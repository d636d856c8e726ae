"""Evaluating without training, and what a terminal and a log file show."""

import os

import pytest
from helpers import OFFLINE, SCRIPTS, assert_refused, run

ON_A_TERMINAL = "import sys; sys.stdout.isatty = lambda: True"


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_updates_give_the_first_evaluation_and_no_model(script, world, tmp_path):
    flag = "max_steps" if script in OFFLINE else "total_episodes"
    only = run(script, tmp_path / "only", world.flags(script, **{flag: 0}))
    trained = run(script, tmp_path / "trained", world.flags(script, **{flag: 1}))
    assert only.lines() == trained.lines()[:1] and only.args["finished"]
    assert not [name for name in os.listdir(only.folder) if "model" in name and not name.endswith(".py")]


def test_no_updates_and_no_evaluation_data_is_a_mistake(world, tmp_path):
    flags = world.flags("sft", max_steps=0, eval_dataset_name=None)
    assert_refused(run("sft", tmp_path, flags, check=False), "nothing to do")


def test_a_terminal_gets_bars_and_a_file_plain_lines(world, tmp_path):
    shown = run("reward_model", tmp_path / "terminal", world.flags("reward_model"), before=ON_A_TERMINAL).stdout
    for purpose, total in [("training", 4), ("evaluation", 1), ("reference scores", 3)]:
        assert f"{purpose}:   0%" in shown and f"0/{total} [00:00<" in shown
    logged = run("reward_model", tmp_path / "file", world.flags("reward_model"))
    assert "%|" not in logged.stdout + logged.stderr and "scoring 21 reference rows" in logged.stdout
