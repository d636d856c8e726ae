"""What a script's error advises is done here, in the same folder, and the run then trains."""

import json

import pytest
from helpers import assert_refused, run
from stand_ins import stand_in
from tiny import make_model, make_tokenizer, save, write_rows

CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]


@pytest.fixture
def follow(world, tmp_path):
    def follow(script, wrong, advice, mended):
        flags = world.flags(script, eval_dataset_name=None) | wrong
        flags |= dict(max_steps=1) if "max_steps" in flags else dict(total_episodes=1)
        assert_refused(run(script, tmp_path / "out", flags, check=False), advice)
        result = run(script, tmp_path / "out", flags | mended)
        assert result.args["finished"] and len(result.metric("train/loss")) == 1
        return result

    return follow


@pytest.mark.parametrize(
    ("script", "wrong", "advice", "mended"),
    [
        ("sft", dict(loraplus_lr_ratio=4), "need --lora_r", dict(lora_r=2)),
        ("rloo", dict(reference_free=True), "needs --kl_coef 0", dict(kl_coef=0)),
        ("rloo", dict(reward_weights=[1, 2]), "one for each", dict(reward_weights=[2])),
        ("ppo", dict(missing_eos_score=-1), "give one --missing_eos flag", dict(missing_eos_penalty=None)),
        ("sft", dict(eos_token="<stop>", lora_r=2), "drop --lora_r", dict(lora_r=0)),
    ],
)
def test_a_flag(script, wrong, advice, mended, follow):
    follow(script, wrong, advice, mended)


def test_a_reward_is_given(follow, world):
    follow("ppo", dict(reward_model_path=None, reward_fn=None), "give --reward", dict(reward_fn=world.vowels))


def test_an_environment_that_pays_nothing_gets_a_reward(follow, world, tmp_path):
    (tmp_path / "game.py").write_text("def play(**_): return None")
    wrong = dict(env_fn=f"{tmp_path}/game.py:play", reward_model_path=None, reward_fn=None)
    follow("grpo", wrong, "give --reward_fn", dict(reward_fn=world.vowels))


def test_a_list_of_functions_is_written_as_shown(follow, world):
    follow("rloo", dict(reward_fn=f"{world.vowels},"), "write path/to/file.py:name", dict(reward_fn=world.vowels))


def test_a_model_without_an_eos_gets_one(follow, tmp_path):
    tokenizer = make_tokenizer(pad=None)
    tokenizer.eos_token = None
    model = save(tmp_path / "model", make_model(eos_token_id=None), tokenizer)
    follow("sft", dict(model_name_or_path=model), "give --eos_token", dict(eos_token="<eos>"))


def test_new_tokens_are_trained_by_sft_first(follow, world, tmp_path):
    new = dict(dataset_name=write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}]), eos_token="<|im_end|>")
    new |= dict(chat_template_path=stand_in("smollm2", tmp_path / "source"))
    taught = run("sft", tmp_path / "sft", world.flags("sft", max_steps=1, eval_dataset_name=None, **new))
    wrong = new | dict(reward_model_path=None)
    follow("grpo", wrong, "first train them with sft.py", dict(model_name_or_path=taught.folder))


def test_another_template_writes_an_environments_reply(follow, tmp_path):
    (tmp_path / "game.py").write_text("def play(**_): return [{'role': 'tool', 'content': '1'}]")
    model = stand_in("brief", tmp_path / "model", weights=True)
    template = (model / "chat_template.jinja").read_text()
    (tmp_path / "whole.jinja").write_text(template)
    (model / "chat_template.jinja").write_text(template.replace("in messages", "in messages if m.role != 'tool'"))
    wrong = dict(model_name_or_path=model, dataset_name=write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}]))
    wrong |= dict(env_fn=f"{tmp_path}/game.py:play", reward_model_path=None, stop_strings=list("abcdefghijklmnop"))
    follow("grpo", wrong, "--chat_template_path takes another", dict(chat_template_path=tmp_path / "whole.jinja"))


def test_reference_columns_are_given_in_no_row(follow, world, tmp_path):
    rows = [world.rows[0] | {"ref_chosen_logps": -1, "ref_rejected_logps": -2}, world.rows[1]]
    wrong = dict(dataset_name=write_rows(tmp_path / "some.jsonl", rows))
    follow("dpo", wrong, "in every row, or in none", dict(dataset_name=world.train))


def test_a_folder_in_use_is_resumed(world, tmp_path):
    flags = world.flags("sft", max_steps=1, eval_dataset_name=None)
    record = run("sft", tmp_path, flags).args
    (tmp_path / "args.json").write_text(json.dumps(record | {"finished": False}))
    assert_refused(run("sft", tmp_path, flags, check=False), "pick another, or --resume")
    assert run("sft", tmp_path, flags | dict(resume=True)).args["finished"]
