"""The environments in examples/ and the manual, alone and under grpo.py."""

import asyncio
import json
import re

import pytest
from helpers import ROOT, run, run_command
from parrot import parrot
from tiny import write_rows

from examples.environments import TOOLS, calculator, guessed, guessing_game
from examples.rewards import exact_answer, twenty_words
from examples.treasure import Treasure, make_rows

ONE_UPDATE = dict(num_generations=2, per_device_train_batch_size=2, total_episodes=1, max_turns=2, log_completions=True)


def call(expression):
    return f"<tool_call>\n{json.dumps({'name': 'calculator', 'arguments': {'expression': expression}})}\n</tool_call>"


def answers(said):
    replies = asyncio.run(calculator(completion=[{"role": "assistant", "content": said}], prompt=[]))
    return replies and [reply["content"] for reply in replies]


@pytest.mark.parametrize(
    "expression, value",
    [
        ("72*81", "5832"),
        (" -(2 + 3) * 4 / +8", "-2.5"),
        ("0.1 + 0.2", "0.3"),
        ("50 * 2", "100"),
        ("2**64 - 1", "18446744073709551615"),
    ],
)
def test_the_calculator_is_exact(expression, value):
    assert answers(call(expression)) == [value]


@pytest.mark.parametrize(
    "expression",
    ["1/0", "0**-1", "1e999", "9**9**9", "(-1)**0.5", "2^3", "2 x 3", "'a'*3", "True+1", "", "\0", "1+" * 100 + "1", 7],
)
def test_a_bad_expression_gets_a_message(expression):
    assert answers(call(expression))[0].startswith("error: ")


@pytest.mark.parametrize("text", ["2*3", "[]", '{"name": "search", "arguments": {"expression": "1"}}', "[" * 10_000])
def test_a_bad_call_gets_a_message(text):
    assert answers(f"<tool_call>{text}</tool_call>")[0].startswith("error: ")


def test_the_calculator_runs_no_code(tmp_path):
    assert answers(call(f"open('{tmp_path}/x', 'w').write('1')"))[0].startswith("error: ")
    assert not (tmp_path / "x").exists()


def test_each_call_outside_the_reasoning_is_answered():
    assert answers(f"<think>{call('1')}</think>Two sums: {call('1+1')}\n{call('1+2')}") == ["2", "3"]
    assert answers(f"<think>{call('1')}</think>It is 1.") is None


@pytest.mark.parametrize(
    "completion, reply",
    [
        (" 3\n", "Higher.\nGuess:"),
        (" 3\nHigher.\nGuess: 9\n", "Lower.\nGuess:"),
        (" 3\nHigher.\nGuess: seven\n", "Say a number.\nGuess:"),
        (" 6 7 8\n", "Lower.\nGuess:"),
        (" 3\nHigher.\nGuess: 7.\n", None),
    ],
)
def test_the_game_and_its_reward_read_the_last_guess(completion, reply):
    assert guessing_game(completion=completion, secret="7", prompt="") == reply
    assert guessed(completions=[completion], secret=["7"], prompts=[""]) == [float(reply is None)]


def test_the_example_rewards_read_the_policys_last_message():
    exchange = [{"role": "assistant", "content": "It is 41"}, {"role": "tool", "content": "42"}]
    assert exact_answer([exchange, exchange], answer=[42, 41]) == [0, 1]
    assert twenty_words([exchange]) == [-1.7]


def test_grpo_calls_the_calculator(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": "What is 6 times 7?"}], "answer": 42, "tools": TOOLS}]
    flags = dict(model_name_or_path=parrot(tmp_path / "policy", "qwen2_5", call("6*7")), gradient_accumulation_steps=1)
    flags |= dict(dataset_name=write_rows(tmp_path / "rows.jsonl", rows))
    flags |= dict(env_fn=f"{ROOT}/examples/environments.py:calculator")
    flags |= dict(reward_fn=f"{ROOT}/examples/rewards.py:exact_answer")
    line = run("grpo", tmp_path / "out", flags | ONE_UPDATE).lines("completions/step-1.jsonl")[0]
    assert [message["content"] for message in line["completion"]] == [call("6*7"), "42", call("6*7"), "42"]
    assert line["score"] == 0  # the tool's own 42 is no answer


def test_after_a_plain_prompt_a_tools_reply_earns_nothing_either(tmp_path):
    (tmp_path / "tool.py").write_text("def tell(**columns):\n    return ' It is 42.'\n")
    rows = [{"prompt": "What is 6 times 7?", "answer": answer} for answer in (41, 42)]
    flags = dict(model_name_or_path=parrot(tmp_path / "policy", "smollm2", " 41"), gradient_accumulation_steps=2)
    flags |= dict(dataset_name=write_rows(tmp_path / "rows.jsonl", rows), env_fn=f"{tmp_path}/tool.py:tell")
    flags |= dict(reward_fn=f"{ROOT}/examples/rewards.py:exact_answer,twenty_words")
    lines = run("grpo", tmp_path / "out", flags | ONE_UPDATE).lines("completions/step-1.jsonl")
    assert {line["completion"] for line in lines} == {" 41 It is 42." * 2}
    assert {line["row"]: line["rewards/exact_answer"] for line in lines} == {1: 1, 2: 0}
    assert {line["rewards/twenty_words"] for line in lines} == {-1.9}


def test_grpo_plays_the_guessing_game(tmp_path):
    rows = [{"prompt": "I think of a number from 1 to 9.\nGuess:", "secret": secret} for secret in (5, 8)]
    flags = dict(model_name_or_path=parrot(tmp_path / "policy", "smollm2", " 5\n"), gradient_accumulation_steps=2)
    flags |= dict(dataset_name=write_rows(tmp_path / "rows.jsonl", rows), stop_strings=["\n"])
    flags |= dict(env_fn=f"{ROOT}/examples/environments.py:guessing_game")
    flags |= dict(reward_fn=f"{ROOT}/examples/environments.py:guessed")
    lines = run("grpo", tmp_path / "out", flags | ONE_UPDATE).lines("completions/step-1.jsonl")
    assert {(line["completion"], line["score"]) for line in lines} == {(" 5\n", 1), (" 5\nHigher.\nGuess:" * 2, 0)}


@pytest.mark.parametrize(
    "words, sizes",
    [
        (["environments.py", "calculator"], [88 * 87 // 2 - 200, 200]),
        (["environments.py", "guessing_game"], [85 * 15 - 200, 200]),
        (["treasure.py"], [25 * 24 - 200, 200]),
    ],
)
def test_a_command_writes_distinct_rows(words, sizes, tmp_path):
    run_command([ROOT / "examples" / words[0], *words[1:], "--out", tmp_path], check=True)
    splits = [(tmp_path / f"{split}.jsonl").read_text().splitlines() for split in ("train", "validation")]
    assert [len(rows) for rows in splits] == sizes
    assert len(set(splits[0] + splits[1])) == sum(sizes)


# ---- The treasure hunt -----------------------------------------------------------------------------------------------


def hunt(moves, start, treasure):
    game = Treasure(start=start, treasure=treasure)
    text = ""
    steps = []
    for move in moves:
        text += f" {move}\n"
        steps.append(game.step(text))
        text += steps[-1][0]
    return steps


def test_the_treasure_hunt_keeps_the_players_square():
    assert hunt(["west", "east", "north or east", "east", "north"], start=[0, 0], treasure=[2, 1]) == [
        ("Compass: E", -0.1, False),  # into the edge
        ("Compass: N", 0.1, False),
        ("Compass: N", -0.1, False),
        ("Compass: N", 0.1, False),
        ("Found.", 2, True),
    ]


def test_the_worst_win_passes_and_the_best_loss_does_not():
    win = hunt(["west"] * 7 + ["east"], start=[0, 0], treasure=[1, 0])
    loss = hunt(["east"] * 4 + ["north"] * 3 + ["south"], start=[0, 0], treasure=[4, 4])
    assert [sum(reward for _, reward, _ in steps) for steps in (win, loss)] == pytest.approx([1.3, 0.6])
    assert loss[-1] == ("Lost.", -0.1, True)


def test_following_the_compass_wins_every_game():
    names = dict(N="north", S="south", E="east", W="west")
    train, held_out = make_rows(seed=0)
    for row in train + held_out:
        game = Treasure(**row)
        text = ""
        done = False
        while not done:
            text += f" {names[(row['prompt'] + text)[-1]]}\n"
            reply, _, done = game.step(text)
            text += reply
        assert reply == "Found."


# ---- The manual ------------------------------------------------------------------------------------------------------


def test_the_class_for_trls_users_keeps_a_count_for_each_episode(tmp_path):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/trl.md").read_text())
    (tmp_path / "counter.py").write_text(next(block for block in blocks if "Toolbox" in block))
    said = '<tool_call>{"name": "add", "arguments": {"amount": 3}}</tool_call>'
    rows = [{"prompt": [{"role": "user", "content": "Count to 6."}], "target": 6}]
    flags = dict(model_name_or_path=parrot(tmp_path / "policy", "qwen2_5", said), gradient_accumulation_steps=1)
    flags |= dict(dataset_name=write_rows(tmp_path / "rows.jsonl", rows), env_fn=f"{tmp_path}/counter.py:Counter")
    lines = run("grpo", tmp_path / "out", flags | ONE_UPDATE).lines("completions/step-1.jsonl")
    assert [[message["content"] for message in line["completion"]] for line in lines] == [[said, "3", said, "6"]] * 2
