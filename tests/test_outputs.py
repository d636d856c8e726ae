"""What a run leaves behind: its folder, wandb and the hub."""

import hashlib
import http.server
import json
import threading

import pytest
from helpers import ROOT, assert_same_run, run
from test_layouts import KILL_AT_RENAME
from tiny import make_rows, write_rows

COUNT_CALLS = """
import transformers
call = transformers.PreTrainedTokenizerBase.__call__
def counted(self, text, **options):
    if text == "f" * 33:
        open({path!r}, "a").write("x")
    return call(self, text, **options)
transformers.PreTrainedTokenizerBase.__call__ = counted
"""


def test_the_folder_records_the_run(world, tmp_path):
    result = run("rloo", tmp_path, world.flags("rloo", eval_steps=2))
    script = (ROOT / "rloo.py").read_bytes()
    assert (tmp_path / "rloo.py").read_bytes() == script
    assert result.args["script_sha256"] == hashlib.sha256(script).hexdigest()
    sizes = ("world_size", "local_mini_batch_size", "local_batch_size", "batch_size", "num_updates")
    assert [result.args[name] for name in sizes] == [1, 8, 16, 16, 4]
    assert "--eval_steps 2" in result.args["command"] and "transformers" in result.args["versions"]
    assert result.metric("train/episode") == [16, 32, 48, 64]
    assert [line["step"] for line in result.lines() if "eval/objective/kl" in line] == [0, 2, 4]
    assert [sample["step"] for sample in result.lines("samples.jsonl")] == [0] * 5 + [2] * 5 + [4] * 5


def test_resume_after_an_epoch_of_1000_rows(world, tmp_path):
    """Update 8 is the short batch that ends the first epoch."""
    data = write_rows(tmp_path / "rows.jsonl", make_rows(1000, seed=2))
    flags = world.flags(
        "sft", dataset_name=data, per_device_train_batch_size=128, max_steps=10, save_steps=2, resume=True
    )
    kill = KILL_AT_RENAME.replace("checkpoint-4", "checkpoint-10")
    assert run("sft", tmp_path / "broken", flags, before=kill, check=False).code == -9
    resumed = run("sft", tmp_path / "broken", flags)
    assert "checkpoint-8" in resumed.stdout
    assert_same_run(resumed, run("sft", tmp_path / "whole", flags), tolerance=0)


def test_a_resumed_run_keeps_its_wandb_id(world, tmp_path):
    flags, env = world.flags("sft", report_to="wandb", save_steps=2, resume=True), {"WANDB_DIR": str(tmp_path)}
    stop = KILL_AT_RENAME.replace("os.kill(os.getpid(), signal.SIGKILL)", "raise KeyboardInterrupt")
    assert run("sft", tmp_path / "out", flags, env=env, before=stop, check=False).code
    result = run("sft", tmp_path / "out", flags, env=env)
    assert [path.name for path in tmp_path.glob("wandb/offline-run-*/*.wandb")] == [
        f"run-{result.args['run_id']}.wandb"
    ] * 2


def test_two_processes_tokenize_once(world, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "f" * 33, "completion": "a"}])
    flags = world.flags("sft", dataset_name=data, max_steps=1, eval_dataset_name=None)
    run("sft", tmp_path / "out", flags, "ddp", before=COUNT_CALLS.format(path=f"{tmp_path}/calls"))
    assert (tmp_path / "calls").read_text() == "x"


@pytest.fixture
def hub():
    """A local server that answers as the hub does to a repository's creation and to one commit."""
    requests = {}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = requests[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            files = json.loads(body)["files"] if "preupload" in self.path else []
            answer = dict(url=f"{url}/me/model", commitUrl=f"{url}/me/model/commit/0", commitOid="0")
            answer["files"] = [dict(path=file["path"], uploadMode="regular", shouldIgnore=False) for file in files]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield url, requests
        server.shutdown()


def test_push_to_hub(hub, world, tmp_path):
    url, requests = hub
    flags = world.flags("sft", push_to_hub=True, hub_model_id="me/model", save_steps=4)
    local = f"from huggingface_hub import constants as c; c.ENDPOINT = {url!r}; c.HF_HUB_DISABLE_XET = True"
    run("sft", tmp_path, flags, env={"HF_TOKEN": "test"}, before=local)
    assert b"private" in requests["/api/repos/create"]
    commit = [json.loads(line) for line in requests["/api/models/me/model/commit/main"].splitlines()]
    files = {entry["value"]["path"] for entry in commit if entry["key"] == "file"}
    assert {"model.safetensors", "config.json", "tokenizer.json", "args.json"} <= files
    assert not any("checkpoint" in name or "samples" in name for name in files)
