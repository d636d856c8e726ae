"""A script copied alone trains on plain data, and with its tools on two machines."""

import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from helpers import ROOT, SCRIPTS, TIMEOUT, Result, assert_refused, assert_same_run, command_line, free_port, run
from reading import assistant, user
from tiny import CHATML, make_model, make_tokenizer, save, write_rows

NOT_INSTALLED = "import sys; sys.modules['onefile_rlhf'] = None"


def as_chats(rows):
    answers = ("chosen", "rejected", "completion")
    return [{"prompt": [user(row["prompt"])]} | {name: [assistant(row[name])] for name in answers} for row in rows]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), make_model("llama"), make_tokenizer(template=CHATML))


def flags_for(script, world, model, **changes):
    """One update, with no file of the repository."""
    flags = world.flags(script, model_name_or_path=model, eval_dataset_name=None)
    if script in ("sft", "reward_model", "dpo"):
        return flags | dict(max_steps=1, reference_dataset_name=None) | changes
    return flags | dict(total_episodes=1) | changes


def write(path, rows):
    if path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
        return path
    return write_rows(path, rows)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_copy_trains_on_plain_text_and_chats_from_json_lines_and_parquet(script, world, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy = tmp_path / f"{script}.py"
    shutil.copy(ROOT / copy.name, copy)
    text, chats = world.rows[:8], as_chats(world.rows[:8])
    for name, rows in [("both.jsonl", text + chats), ("text.parquet", text), ("chats.parquet", chats)]:
        flags = flags_for(script, world, model, dataset_name=write(tmp_path / name, rows))
        result = run(copy, tmp_path / f"run on {name}", flags, before=NOT_INSTALLED)
        assert f"{len(rows)} whole" in result.stdout and not (result.folder / "converted").exists()
        assert result.args["finished"] and result.metric("train/grad_norm")[0] > 0

    pd.DataFrame(text).to_csv("rows.csv", index=False)
    flags = flags_for(script, world, model, dataset_name="rows.csv")
    refusal = run(copy, tmp_path / "refused", flags, before=NOT_INSTALLED, check=False)
    assert_refused(refusal, "rows.csv", "tools/convert_data.py", "pip install", "copy its tools/ folder")


def test_two_machines_with_their_own_caches_train_one_processs_weights_from_csv(world, tmp_path):
    data = tmp_path / "rows.csv"
    pd.DataFrame(world.rows).to_csv(data, index=False)
    flags = world.flags("sft", dataset_name=data, eval_dataset_name=None)
    port = free_port()
    launches = []
    for rank in (0, 1):
        words = [sys.executable, "-m", "accelerate.commands.launch", f"--config_file={ROOT}/benchmark/configs/ddp.yaml"]
        words += ["--num_machines=2", "--num_processes=2", f"--machine_rank={rank}", "--mixed_precision=no"]
        words += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}", str(ROOT / "tests/on_cpu.py")]
        words += command_line("sft", tmp_path / "two", flags | dict(per_device_train_batch_size=4))
        home = tmp_path / f"machine{rank}"
        env = os.environ | dict(HF_HOME=str(home), HF_DATASETS_CACHE=str(home / "datasets"))
        with open(tmp_path / f"log{rank}", "w") as log:
            launches.append(subprocess.Popen(words, env=env, stdout=log, stderr=subprocess.STDOUT))
    try:
        codes = [launch.wait(TIMEOUT) for launch in launches]
    finally:
        for launch in launches:
            launch.terminate()
    assert codes == [0, 0], [(tmp_path / f"log{rank}").read_text()[-3000:] for rank in (0, 1)]

    two = Result(tmp_path / "two", 0, "", "")
    assert two.args["world_size"] == 2
    assert all(list((tmp_path / f"machine{rank}").rglob("*.arrow")) for rank in (0, 1))
    [converted] = (two.folder / "converted").iterdir()
    assert [json.loads(line)["prompt"] for line in converted.read_text().splitlines()] == [
        row["prompt"] for row in world.rows
    ]
    assert_same_run(two, run("sft", tmp_path / "one", flags | dict(dataset_name=world.train)))
