"""--push_to_hub leaks nothing and overwrites nothing unasked. The real client talks to a local server."""

import base64
import hashlib
import http.server
import json
import os
import re
import shlex
import subprocess
import sys
import threading

import pytest
from helpers import ROOT, Result, assert_refused, run
from run_support import contents

READ_THE_VARIABLES = "import huggingface_hub.constants, importlib; importlib.reload(huggingface_hub.constants)"


class Hub(http.server.HTTPServer):
    """The repositories of a user called "me": their files, and which of them are public."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.public = set()
        self.refuses_commits = False
        self.token_is_read_only = False
        self.env = dict(HF_ENDPOINT=self.url, HF_HOME=str(home), HF_TOKEN="test", HF_HUB_DISABLE_XET="1")
        self.env |= dict(HF_HUB_OFFLINE="0", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")

    def push(self, script, folder, flags, check=True):
        return run(script, folder, flags | dict(push_to_hub=True), env=self.env, before=READ_THE_VARIABLES, check=check)

    def python(self, *words):
        done = subprocess.run([sys.executable, *words], env=os.environ | self.env, capture_output=True, text=True)
        return Result(None, done.returncode, done.stdout, done.stderr)

    def upload(self, *words):
        return self.python(ROOT / "tools/upload.py", *words)


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, **fields):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode())

    def do_GET(self):
        name = next(iter(re.findall(r"^/api/models/(me/\w+)", self.path)), None)
        if name not in self.server.files:
            return self.answer(404)
        if self.path.endswith("/auth-check/write"):
            return self.answer(403 if self.server.token_is_read_only else 200)
        siblings = [{"rfilename": path} for path in (".gitattributes", *self.server.files[name])]
        self.answer(200, id=name, private=name not in self.server.public, siblings=siblings)

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if hub.token_is_read_only:
            return self.answer(403, error="this token may only read")
        if self.path == "/api/repos/create":
            request = json.loads(body)
            if (name := f"me/{request['name']}") in hub.files:
                return self.answer(409, url=f"{hub.url}/{name}")
            hub.files[name] = {}
            if not request.get("private") and request.get("visibility") != "private":
                hub.public.add(name)
            return self.answer(200, url=f"{hub.url}/{name}")
        name, action = re.match(r"/api/models/(me/\w+)/(preupload|commit)/main", self.path).groups()
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            return self.answer(200, files=[dict(path=p, uploadMode="regular", shouldIgnore=False) for p in paths])
        if hub.refuses_commits:
            return self.answer(403, error="storage limit reached")
        for entry in map(json.loads, body.splitlines()):
            if entry["key"] == "file":
                hub.files[name][entry["value"]["path"]] = base64.b64decode(entry["value"]["content"])
            elif entry["key"] == "deletedFile":
                del hub.files[name][entry["value"]["path"]]
        self.answer(200, commitUrl=f"{hub.url}/{name}/commit/0", commitOid="0")


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def weights_in(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_public_repository_stops_the_run_before_training(hub, world, tmp_path):
    hub.files["me/open"], hub.public = {}, {"me/open"}
    result = hub.push("dpo", tmp_path / "out", world.flags("dpo", hub_model_id="me/open"), check=False)
    assert_refused(result, "me/open", "public")
    assert not hub.files["me/open"] and not (tmp_path / "out/metrics.jsonl").exists()


def test_only_the_model_goes_and_a_failed_upload_is_tried_again(hub, world, tmp_path):
    folder, flags = tmp_path / "out", world.flags("rloo", lora_r=4, save_steps=4, log_completions=True, resume=True)
    hub.refuses_commits = True
    assert_refused(hub.push("rloo", folder, flags, check=False), "--push_to_hub", "--resume")
    hub.refuses_commits = False
    for name in (".env", "adapter/.env", "notes.json"):
        (folder / name).write_text("KEY=made-up")
    assert "is finished" in hub.push("rloo", folder, flags).stdout

    files, common = hub.files["me/out"], ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    adapter = [f"adapter/{name}" for name in ("adapter_config.json", "adapter_model.safetensors", "base.json", *common)]
    assert set(files) == {"config.json", "model.safetensors", "metrics.jsonl", "rloo.py", *common, *adapter}
    assert not hub.public and not [name for name in files if str(tmp_path.parent).encode() in files[name]]
    assert json.loads(files.pop("adapter/adapter_config.json"))["base_model_name_or_path"] == "policy"
    assert files.items() <= contents(folder).items()


def test_another_runs_repository_is_overwritten_only_if_it_is_named(hub, world, tmp_path):
    first, second = tmp_path / "a/runs/dpo", tmp_path / "b/runs/dpo"
    flags = world.flags("dpo", eval_dataset_name=None, lr_scheduler_type="constant", save_steps=1, resume=True)
    hub.push("dpo", first, flags | dict(max_steps=1, lora_r=4))
    assert_refused(hub.push("dpo", second, flags, check=False), "me/dpo", "--hub_model_id")
    assert hub.files["me/dpo"]["model.safetensors"] == weights_in(first) and not (second / "metrics.jsonl").exists()

    hub.push("dpo", first, flags | dict(max_steps=2, lora_r=4))  # its own run, extended
    assert hub.files["me/dpo"]["model.safetensors"] == weights_in(first)

    hub.files["me/dpo"]["README.md"] = b"A model card."
    hub.push("dpo", second, flags | dict(hub_model_id="me/dpo"))
    assert hub.files["me/dpo"].pop("README.md") and hub.files["me/dpo"]["model.safetensors"] == weights_in(second)
    assert set(hub.files["me/dpo"]) <= set(contents(second))  # the first run's adapter is not left beside it


def test_a_read_only_token_stops_the_run_before_training(hub, world, tmp_path):
    hub.files["me/out"] = {}
    hub.token_is_read_only = True
    result = hub.push("dpo", tmp_path / "out", world.flags("dpo", hub_model_id="me/out"), check=False)
    assert_refused(result, "token cannot write", "me/out")
    assert not (tmp_path / "out/metrics.jsonl").exists()


def write_run(folder, names, **record):
    """A run's folder, in which each file holds its own name. The run's script is mine.py."""
    for name in ["mine.py", *names]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    record = dict(finished=True, pushed_to=None, script_sha256=hashlib.sha256(b"mine.py").hexdigest()) | record
    (folder / "args.json").write_text(json.dumps(record))
    return record


def test_by_hand_only_the_model_and_the_script_that_ran_go(hub, tmp_path):
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
    public = ["config.json", "adapter/adapter_model.safetensors", *shards]
    private = ["a_reward.py", "functions/mine.py", "functions/config.json", "checkpoint-1/config.json", "samples.jsonl"]
    record = write_run(tmp_path / "out", public + private, seed=3)
    assert hub.upload(tmp_path / "out").code == 0
    assert hub.files == {"me/out": {name: name.encode() for name in ["mine.py", *public]}}
    assert not hub.public
    assert json.loads((tmp_path / "out/args.json").read_text()) == record | dict(pushed_to="me/out")


def test_by_hand_a_failed_upload_names_the_command_that_tries_again(hub, tmp_path):
    write_run(tmp_path / "my run", ["model.safetensors"])
    hub.files["me/named"] = {"model-00001-of-00001.safetensors": b"an older model"}
    hub.refuses_commits = True
    failed = hub.upload(tmp_path / "my run", "--hub_model_id", "me/named")
    assert_refused(failed, "storage limit reached", "the model is saved", "--resume")
    assert json.loads((tmp_path / "my run/args.json").read_text())["pushed_to"] is None

    hub.refuses_commits = False
    [advice] = re.findall(r"`python ([^`]+)`", failed.stderr)
    assert hub.python(*shlex.split(advice)).code == 0
    assert set(hub.files["me/named"]) == {"model.safetensors", "mine.py"}


def test_by_hand_only_a_finished_run_goes(hub, tmp_path):
    folder = tmp_path / "out"
    assert_refused(hub.upload(folder), "no folder")
    write_run(folder, ["model.safetensors"], finished=False)
    assert_refused(hub.upload(folder), "not finished", "--resume")
    (folder / "args.json").write_text("{")
    assert_refused(hub.upload(folder), "args.json is damaged")
    (folder / "args.json").unlink()
    assert_refused(hub.upload(folder), "no args.json")
    assert not hub.files


def test_the_check_needs_only_a_folder_and_uploads_nothing(hub, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    assert hub.upload(folder, "--check").code == 0
    assert hub.files == {"me/out": {}} and not hub.public and not list(folder.iterdir())

    hub.files["me/out"]["model.safetensors"] = b"a model"
    assert_refused(hub.upload(folder, "--check"), "me/out holds another run", "--hub_model_id")
    write_run(folder, [], finished=False, pushed_to="me/out")
    assert hub.upload(folder, "--check").code == 0
    hub.public.add("me/out")
    assert_refused(hub.upload(folder, "--check"), "me/out is public")
    assert hub.files == {"me/out": {"model.safetensors": b"a model"}}


@pytest.mark.parametrize("name", ["me/old", "me/new"])
def test_the_check_stops_a_read_only_token(hub, tmp_path, name):
    hub.files["me/old"] = {}
    hub.token_is_read_only = True
    assert_refused(hub.upload(tmp_path, "--hub_model_id", name, "--check"), f"token cannot write to {name}", "HF_TOKEN")
