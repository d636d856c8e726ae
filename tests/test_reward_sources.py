"""Where reward functions come from, what they are told, and what becomes of answers that cannot be used."""

import pytest
from helpers import ONLINE, assert_refused, run
from parrot import parrot
from tiny import make_model, save, write_rows
from transformers import AutoTokenizer

FUNCTIONS = """
WON = set()
def play(completion, **_):
    WON.add(str(completion))
def won(completions, **_): return [float(str(each) in WON) for each in completions]

def constant(completions, **_): return [1.0] * len(completions)
def outages(completions, **_): return [None if len(text) % 3 == 0 else -float(len(text)) for text in completions]
def by_index(completions, **_): return {i: 5.0 for i in range(len(completions))}
def never(completions, **_): return [None] * len(completions)
def answered(answer, **_): return answer
def named(completions, trainer_state, **_): return [trainer_state.global_step] * len(completions)
def in_keywords(completions, **kwargs): return [kwargs["trainer_state"].max_steps] * len(completions)

def check(**_): return [{"role": "tool", "name": "check", "content": "accepted"}]
def accepted(completions, **_): return [float(chat[-1]["content"] == "accepted") for chat in completions]
def clock(completion, **_): return None if completion[1:] else [{"role": "tool", "name": "clock", "content": "12:00"}]
def ids(completion_ids, **_):
    print("IDS", completion_ids[0])
    return [0] * len(completion_ids)
"""
CHAT = [{"prompt": [{"role": "user", "content": "Hi"}]}]


@pytest.fixture
def train(world, tmp_path, monkeypatch):
    """One update of 16 responses, in a folder that has the functions above as mine.py."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FUNCTIONS)

    def train(reward_fn, script="grpo", check=True, **changes):
        flags = dict(reward_fn=reward_fn, reward_model_path=None, missing_eos_penalty=None, eval_dataset_name=None)
        flags |= dict(total_episodes=1, log_completions=True)
        return run(script, tmp_path / "out", world.flags(script, **flags | changes), check=check)

    return train


def test_a_file_that_two_flags_name_is_one_module(train):
    result = train("mine.py:won", env_fn="./mine.py:play", response_length=100)
    assert result.metric("train/objective/scores") == [1]


def test_packages_modules_and_two_files_of_one_name(train, tmp_path):
    for folder, value in [("graders", 1), ("a", 2), ("b", 4)]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "marks.py").write_text(f"def {folder}(prompts, **_): return [{value}] * len(prompts)")
    (tmp_path / "graders/__init__.py").touch()
    (tmp_path / "graders/scale.py").write_text("FULL = 8")
    with (tmp_path / "graders/marks.py").open("a") as file:
        file.write("\nfrom .scale import FULL\ndef full(prompts, **_): return [FULL] * len(prompts)")
    result = train("graders/marks.py:full,graders.marks:graders,a/marks.py:a,b/marks.py:b")
    assert result.metric("train/objective/scores") == [15] and len(set(result.args["functions"].values())) == 4


def test_a_function_of_an_installed_module(train, tmp_path):
    policy = parrot(tmp_path / "policy", "smollm2", words="<think>So</think>4")
    data = write_rows(tmp_path / "rows.jsonl", CHAT)
    result = train("trl.rewards:think_format_reward", model_name_or_path=policy, dataset_name=data)
    assert result.metric("train/objective/scores") == [1]


@pytest.mark.parametrize("script", ONLINE)
def test_beside_another_reward_none_is_the_worst_of_its_prompt(script, train):
    lines = train("mine.py:constant,outages", script).lines("completions/step-1.jsonl")
    filled = []
    for line in lines:
        given = [each["rewards/outages"] for each in lines if each["row"] == line["row"] and each["rewards/outages"]]
        filled += [min(given, default=0)] if line["rewards/outages"] is None else []
        assert line["score"] == 1 + (line["rewards/outages"] or min(given, default=0))
    assert filled and (any(filled) or script == "ppo")


@pytest.mark.parametrize(
    ("reward_fn", "words"),
    [
        ("mine.py:by_index", ["by_index must return a list"]),
        ("mine.py:never", ["only None", "nothing is learnt"]),
        ("nowhere.marks:f", ["nowhere"]),
        ("mine.py:constant,mine.py:outages,", ["not a list of functions"]),
    ],
)
def test_what_can_teach_nothing_stops_the_run(reward_fn, words, train, tmp_path):
    assert_refused(train(reward_fn, check=False), "--reward_fn", *words)
    assert not (tmp_path / "out/model.safetensors").exists()


def test_no_figure_is_logged_for_what_nothing_judged(train, world, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "e", "answer": 7}])
    result = train("mine.py:answered", dataset_name=data, eval_dataset_name=world.validation)
    names = {name for line in result.lines() for name in line if name.startswith("eval/")}
    assert names == {"eval/completions/mean_length", "eval/val/contain_eos_token", "eval/frac_reward_zero_std"}
    assert result.metric("train/rewards/answered/mean") == [7] and "for the functions: ['answer']" in result.stdout


def test_a_function_gets_the_trainers_state(train):
    result = train("mine.py:named,in_keywords", total_episodes=48)
    assert result.metric("train/rewards/named/mean") == [0, 1, 2]
    assert result.metric("train/rewards/in_keywords/mean") == [3, 3, 3]


def test_the_last_reply_reaches_the_rewards(train, tmp_path):
    flags = dict(model_name_or_path=parrot(tmp_path / "policy", "qwen2_5"), env_fn="mine.py:check", max_turns=1)
    result = train("mine.py:accepted", dataset_name=write_rows(tmp_path / "rows.jsonl", CHAT), **flags)
    assert result.metric("train/objective/scores") == [1] and result.metric("train/val/contain_eos_token") == [0]


def test_a_tools_reply_under_a_template_that_wants_arguments_as_text(train, tmp_path):
    stop = "<｜end▁of▁sentence｜>"
    policy = parrot(tmp_path / "policy", "deepseekv3", stop=stop)
    flags = dict(model_name_or_path=policy, env_fn="mine.py:clock", response_length=100)
    result = train("mine.py:ids", dataset_name=write_rows(tmp_path / "rows.jsonl", CHAT), **flags)
    tokenizer = AutoTokenizer.from_pretrained(policy)
    call = {"type": "function", "function": {"name": "clock", "arguments": '{"zone": "QQQ"}'}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "12:00"}]
    text = tokenizer.apply_chat_template(CHAT[0]["prompt"] + turns, tokenize=False, add_generation_prompt=True)
    between = text.split("QQQ")[1].split(stop, 1)[1]
    assert "12:00" in between and f"IDS {tokenizer.encode(f'Hello{stop}{between}Hello{stop}')}" in result.stdout


def test_a_reward_model_whose_config_names_no_labels(train, world, tmp_path):
    model = make_model(reward=True)
    model.config.num_labels = 2  # transformers' default, which is not saved
    assert train(None, reward_model_path=save(tmp_path / "rm", model)).metric("train/objective/scores")
