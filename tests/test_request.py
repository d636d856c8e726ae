"""The format between a script and the converter, which an old copy of a script relies on, and a user's own ids."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, assert_refused
from reading import assistant, chat, command, read_all, user
from tiny import CHATML, END, EOS, make_model, make_tokenizer, save, write_rows

TOKENIZER = make_tokenizer(template=CHATML)
ROWS = [
    {"instruction": "a", "output": 4, "id": "é"},
    {"prompt": "a", "completion": " "},
    {"messages": [user("q"), assistant("3", weight=0), *chat("r", "4")]},
    {"tokenized": {"prompt": [5], "responses": [[6]]}},
]
PLAIN = [
    {"prompt": chat("a"), "completion": [assistant("4")], "id": "é"},
    {"skipped_for": "an empty answer"},
    *ROWS[2:],
]
TWO_WORKERS = """
import os, runpy, sys
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
import conversion.request
conversion.request.ROWS_PER_WORKER = 1
os.cpu_count = lambda: 2
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), make_model("llama"), TOKENIZER)


def ask(folder, rows, python=(), **changes):
    request = dict(format=1, name=str(write_rows(folder / "rows.jsonl", rows)), config=None, split="train", limit=None)
    request |= dict(folder=str(folder / "converted"), kind="example", columns=[], for_functions=False)
    request |= dict(max_prompt_length=99, max_length=99, has_template=True, stop_ids=[EOS, END])
    request |= dict(tokenizer="unused", tokenize=[], a_later_field=1)
    words = [sys.executable, *python, ROOT / "tools/convert_data.py", "--request"]
    return subprocess.run(words, input=json.dumps(request | changes), capture_output=True, text=True)


def written(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in Path(done.stdout.removesuffix("\n")).read_text().splitlines()]


def test_the_first_request_writes_plain_rows_once_and_imports_no_heavy_library(tmp_path):
    first = ask(tmp_path, ROWS, python=["-X", "importtime"])
    assert written(first) == PLAIN
    imported = {line.split("|")[-1].strip() for line in first.stderr.splitlines()}
    assert "fsspec" in imported and not imported & {"torch", "transformers", "datasets"}

    [path] = (tmp_path / "converted").iterdir()
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] in path.name
    before = path.stat()
    assert ask(tmp_path, ROWS).stdout == f"{path}\n"
    assert (path.stat().st_mtime_ns, path.stat().st_ino) == (before.st_mtime_ns, before.st_ino)
    path.write_text("damaged")
    assert written(ask(tmp_path, ROWS)) == PLAIN
    assert written(ask(tmp_path, ROWS, limit=2)) == PLAIN[:2]


def test_listed_rows_get_ids_and_many_are_shared_among_processes(model, tmp_path):
    rows = written(ask(tmp_path, ROWS * 600, python=["-c", TWO_WORKERS], tokenizer=str(model), tokenize=[2, 3, 2399]))
    prompt = "<|start|>user\nq<|end|>\n<|start|>assistant\n3<|end|>\n<|start|>user\nr<|end|>\n<|start|>assistant\n"
    ids = {"prompt": TOKENIZER.encode(prompt), "responses": [TOKENIZER.encode("4<|end|>")]}
    expected = PLAIN * 600
    expected[2] = expected[2398] = ROWS[2] | {"tokenized": ids | {"masks": [[True, True]], "truncated": False}}
    assert rows == expected


def test_a_label_stays_only_for_a_script_that_reads_it(tmp_path):
    rows = [{"question": "q", "answer": "4", "label": False}]
    assert written(ask(tmp_path, rows, columns=["label"])) == [{"prompt": "q", "completion": "4", "label": False}]
    [prompt] = written(ask(tmp_path, rows, kind="prompt", for_functions=True))
    assert prompt.items() >= {"prompt": "q", "answer": "4", "label": False}.items()
    for kind in ("example", "prompt"):
        refused = ask(tmp_path, rows, kind=kind)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert refused.stderr.startswith(f"error: {tmp_path}/rows.jsonl: row 1: `label`")
    assert not list(tmp_path.glob("converted/*.partial"))


@pytest.mark.parametrize(("changes", "words"), [(dict(format=2), "format 2"), (dict(kind="triple"), "'triple'")])
def test_a_request_from_a_newer_script_is_refused(changes, words, tmp_path):
    refused = ask(tmp_path, ROWS, **changes)
    assert refused.returncode == 1 and refused.stderr.startswith("error: ") and words in refused.stderr


def test_a_users_own_ids_are_taken_from_any_file(model, tmp_path):
    ids = {"prompt": [5, 6], "responses": [[7, 8, EOS]], "masks": [[False, True, True]]}
    rows = [{"tokenized": ids}, {"skipped_for": "my reason"}, {"prompt": "a", "completion": "b"}]
    write_rows(tmp_path / "rows.jsonl", rows)
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")  # in which every row has every column
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    commands = {path.suffix: command("sft", model, path) for path in tmp_path.iterdir()}
    wrong = write_rows(tmp_path / "wrong.jsonl", [{"tokenized": ids | {"prompt": [5, 999]}}])
    results = read_all(commands | {"wrong": command("sft", model, wrong)})
    assert_refused(results.pop("wrong"), "row 1", "`tokenized`")
    for result in results.values():
        assert result.code == 0, result.stderr
        own, skipped, text = result.rows
        assert own.items() >= ids.items() and skipped == "skipped for my reason"
        assert (text["prompt"], text["responses"], text["number"]) == ([5], [[6, EOS]], 3)
