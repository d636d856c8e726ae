"""What a run leaves behind, and the snippets of docs/runs.md that load it."""

import hashlib
import re
import shutil

import pytest
import torch
from helpers import ROOT, assert_refused, assert_same_run, run, section
from test_hub import READ_THE_VARIABLES
from test_layouts import KILL_AT_RENAME
from tiny import CHATML, make_model, make_rows, make_tokenizer, save, write_rows
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from wandb_server import serving

COUNT_CALLS = """
import transformers
encode = transformers.PreTrainedTokenizerBase.encode
def counted(self, text, **options):
    if text == "f" * 33:
        open({path!r}, "a").write("x")
    return encode(self, text, **options)
transformers.PreTrainedTokenizerBase.encode = counted
"""
NO_MODEL_MAY_LOAD = """
import os, transformers
transformers.PreTrainedModel.from_pretrained = classmethod(lambda *_, **__: os._exit(9))
"""
QUESTION = [{"role": "user", "content": "say hello"}]
ANSWERS = [[{"role": "assistant", "content": text}] for text in ("hello", "no")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The runs that docs/runs.md names. Each is trained and evaluated on one pair, whose chosen side it quotes."""
    folder = tmp_path_factory.mktemp("manual")
    model = make_model("llama", num_key_value_heads=2)
    base = save(folder / "base", model, make_tokenizer(add_bos=True, template=CHATML))
    chats = write_rows(folder / "chats.jsonl", [dict(prompt=QUESTION, chosen=ANSWERS[0], rejected=ANSWERS[1])])
    texts = write_rows(folder / "texts.jsonl", [dict(prompt="say hello:", chosen=" hello", rejected=" no")])
    others = write_rows(folder / "others.jsonl", make_rows(3, seed=0))

    def train(script, name, data, **flags):
        flags |= dict(model_name_or_path=base, dataset_name=data, eval_dataset_name=data, learning_rate=0.005)
        return run(script, folder / "runs" / name, flags | dict(gradient_accumulation_steps=1))

    return {
        "sft": train("sft", "sft", chats, lora_r=4, lora_target_modules=["all-linear", "lm_head"], max_steps=25),
        "chat_rm": train("reward_model", "chat_rm", chats, reference_dataset_name=others, max_steps=3),
        "text_rm": train("reward_model", "text_rm", texts, reference_dataset_name=others, max_steps=3, lora_r=4),
    }


def logged_scores(result):
    """Of the chosen and the rejected answer, before the offset."""
    mean, margin = result.metric("eval/mean_reward")[-1], result.metric("eval/margin")[-1]
    return [mean + margin / 2, mean - margin / 2]


def test_the_manuals_snippets_give_the_runs_values(runs, monkeypatch):
    monkeypatch.chdir(runs["sft"].folder.parent.parent)
    names = {}
    for snippet in re.findall(r"(?s)```python\n(.*?)```", section("runs", "Loading the model")):
        exec(snippet, names)
    assert names["reply"] == runs["sft"].lines("samples.jsonl")[-1]["completion"] == "hello"
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(names["adapted"](ids).logits, names["policy"](ids).logits, rtol=0, atol=1e-4)
    for kind in ("chat", "text"):
        result = runs[f"{kind}_rm"]
        offset = float(re.search(r"reward_offset (\S+)", result.stdout)[1])
        assert abs(offset) > 0.01
        assert names[f"{kind}_score"] == pytest.approx(logged_scores(result)[0] - offset, abs=2e-4)


def test_plain_transformers_gives_a_chat_reward_models_scores_in_a_padded_batch(runs):
    """The template writes a newline after the stop token."""
    result = runs["chat_rm"]
    tokenizer = AutoTokenizer.from_pretrained(result.folder)
    inputs = tokenizer.apply_chat_template([QUESTION + each for each in ANSWERS], padding=True, return_tensors="pt")
    scores = AutoModelForSequenceClassification.from_pretrained(result.folder)(**inputs).logits[:, 0]
    assert scores.tolist() == pytest.approx(logged_scores(result), abs=1e-4)


def test_the_folder_records_the_run(world, tmp_path):
    result = run("rloo", tmp_path, world.flags("rloo", eval_steps=2))
    script = (ROOT / "rloo.py").read_bytes()
    assert (tmp_path / "rloo.py").read_bytes() == script
    assert result.args["script_sha256"] == hashlib.sha256(script).hexdigest()
    sizes = ("world_size", "mini_batch_size", "local_batch_size", "batch_size", "num_updates")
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


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"rloo.py"}),
        ({"WANDB_SAVE_CODE": "false"}, set()),
        ({"WANDB_DISABLE_CODE": "true"}, set()),
        ({"WANDB_SAVE_CODE": "true", "WANDB_DISABLE_CODE": "true"}, set()),
        ({"WANDB_SAVE_CODE": "true"}, {"rloo.py", "functions/1/rewards.py"}),
    ],
)
def test_the_code_that_goes_to_wandb(settings, expected, world, tmp_path):
    flags = world.flags("rloo", report_to="wandb", total_episodes=16, eval_dataset_name=None, reward_model_path=None)
    with serving(tmp_path) as server:
        result = run("rloo", tmp_path / "out", flags, env=server.env | settings)
    logged = server.runs[result.args["run_id"]]
    assert logged.state == "finished" and logged.config["functions"] == result.args["functions"]
    code = {name: content for name, content in logged.files.items() if name.endswith(".py")}
    assert code == {name: (result.folder / name).read_bytes() for name in expected}
    has_reward = any(b"def vowels" in content for content in logged.files.values())
    assert has_reward == ("functions/1/rewards.py" in expected)


def test_an_account_that_saves_no_code_gets_no_script(world, tmp_path):
    with serving(tmp_path) as server:
        server.account_flags = {"code_saving_enabled": False}
        result = run("sft", tmp_path / "out", world.flags("sft", report_to="wandb", max_steps=1), env=server.env)
    assert "sft.py" not in server.runs[result.args["run_id"]].files and "forbid code" in result.stdout


def test_without_a_wandb_login_a_run_stops_before_any_model_loads(world, tmp_path):
    flags = world.flags("ppo", report_to="wandb")
    with serving(tmp_path) as server:
        logged_out = NO_MODEL_MAY_LOAD + "del os.environ['WANDB_API_KEY']"
        result = run("ppo", tmp_path / "out", flags, env=server.env, before=logged_out, check=False)
        assert_refused(result, "--report_to wandb", "wandb login")
        assert len(result.stderr.splitlines()) == 1 and not server.requests
        assert run("ppo", tmp_path / "out", flags, env=server.env, before=NO_MODEL_MAY_LOAD, check=False).code == 9


def test_the_commits_of_hub_models_are_recorded(world, tmp_path):
    """Both are in the hub's cache, and the policy's tag is not at the commit of its main branch."""
    for name, model, ref, commit in [
        ("sft", world.policy, "main", "a" * 40),
        ("sft", world.policy, "v1", "b" * 40),
        ("rm", world.reward_model, "main", "c" * 40),
    ]:
        repository = tmp_path / f"hub/models--ada--{name}"
        shutil.copytree(model, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / ref).write_text(commit)
    flags = world.flags("rloo", model_name_or_path="ada/sft", model_revision="v1", reward_model_path="ada/rm")
    flags |= dict(total_episodes=16, eval_dataset_name=None)
    with serving(tmp_path) as server:  # which would refuse, and note, any request
        env = server.env | dict(HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1", HF_ENDPOINT=server.url)
        result = run("rloo", tmp_path / "out", flags, env=env, before=READ_THE_VARIABLES)
    assert result.args["commits"] == {"model_name_or_path": "b" * 40, "reward_model_path": "c" * 40}


def test_two_processes_tokenize_once(world, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "f" * 33, "completion": "a"}])
    flags = world.flags("sft", dataset_name=data, max_steps=1, eval_dataset_name=None)
    run("sft", tmp_path / "out", flags, "ddp", before=COUNT_CALLS.format(path=f"{tmp_path}/calls"))
    assert (tmp_path / "calls").read_text() == "x"
