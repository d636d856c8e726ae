"""grpo.py --env_fn with a class: its rewards, its `close`, two processes and a resume."""

from collections import Counter

import pytest
import torch
from helpers import assert_refused, assert_same_run, run
from parrot import parrot
from tiny import write_rows

CLASSES = """
import asyncio, json, os, uuid

def note(*event):
    with open(os.environ["EVENTS"], "a") as file:
        print(json.dumps(event), file=file)

class Scripted:
    "Pays the row's next reward at each step, and is done after the last one. `fails` names a method that raises."

    def __init__(self, prompt, pays, reply, fails):
        if fails == "init":
            raise OSError("init is down")
        self.pays, self.reply, self.fails, self.name = pays, reply, fails, f"{prompt} {uuid.uuid4()}"
        note(self.name, "open")

    def step(self, completion):
        note(self.name, "step")
        if self.fails == "step":
            raise OSError("step is down")
        return self.reply, self.pays.pop(0), not self.pays

    def close(self):
        note(self.name, "close")
        if self.fails == "close":
            raise OSError("close is down")

class Waiting(Scripted):
    async def step(self, completion):
        await asyncio.sleep(0)
        return super().step(completion)

    async def close(self):
        await asyncio.sleep(0)
        super().close()

class Wrapped(Waiting):
    "As under a decorator: plain functions that return coroutines."

    def step(self, completion):
        return super().step(completion)

    def close(self):
        return super().close()

everyone = asyncio.Barrier(4)

class Meeting(Scripted):
    async def step(self, completion):
        await asyncio.wait_for(everyone.wait(), 20)
        return super().step(completion)

    async def close(self):
        await asyncio.wait_for(everyone.wait(), 20)
        super().close()

class Vowels:
    "Pays for the vowels that are new in each turn, and has no `close`."

    def __init__(self, prompt, **columns):
        self.turns_left, self.seen = 1 + len(prompt) % 3, set()
        if prompt == os.getenv("BREAK_AT"):
            raise OSError("the game is down")

    def step(self, completion):
        new = set(completion) & set("aeiou") - self.seen
        self.seen |= new
        self.turns_left -= 1
        return f"{len(self.seen)}?", len(new), self.turns_left == 0

class Returns:
    def __init__(self, result, **columns):
        self.result = eval(result)

    def step(self, completion):
        return self.result

def length(completions, **columns):
    return [len(text) for text in completions]
"""


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    path = tmp_path_factory.mktemp("classes") / "classes.py"
    path.write_text(CLASSES)
    return path


@pytest.fixture(scope="module")
def hello(tmp_path_factory):
    return parrot(tmp_path_factory.mktemp("hello"), "smollm2")


@pytest.fixture
def play(classes, hello, tmp_path):
    """One update, with two episodes a row. The policy's every turn is two tokens: "Hello" and a stop."""

    def play(name, rows, check=True, engine=None, **changes):
        flags = dict(model_name_or_path=hello, dataset_name=write_rows(tmp_path / "rows.jsonl", rows))
        flags |= dict(env_fn=f"{classes}:{name}", num_generations=2, per_device_train_batch_size=2, kl_coef=0)
        flags |= dict(gradient_accumulation_steps=len(rows), total_episodes=1, log_completions=True)
        flags |= dict(max_turns=3, response_length=12)
        env = {"EVENTS": str(tmp_path / "events")}
        return run("grpo", tmp_path / "out", flags | changes, engine, env=env, check=check)

    return play


def game(prompt, pays, reply=".", fails=""):
    return dict(prompt=prompt, pays=pays, reply=reply, fails=fails)


def lives(result):
    """For each object, its prompt and all that was called on it, in order."""
    calls = {}
    for name, event in result.lines("../events"):
        calls.setdefault(name, []).append(event)
    return Counter((name.split()[0], " ".join(events)) for name, events in calls.items())


def by_prompt(result, *keys):
    return {line["prompt"]: tuple(line[key] for key in keys) for line in result.lines("completions/step-1.jsonl")}


@pytest.mark.parametrize("name", ["Scripted", "Waiting", "Wrapped"])
def test_each_object_is_closed_once_when_it_is_done_or_out_of_turns_or_tokens(name, play):
    rows = [game("done", [0.5, 2]), game("turns", [1, 2, 4, 8])]
    rows += [game("reply", [1, 2], "." * 10), game("turn", [1, 2], "." * 9)]  # no room after a reply, and in a turn
    result = play(name, rows, missing_eos_penalty=100)
    assert lives(result) == {
        ("done", "open step step close"): 2,
        ("turns", "open step step step close"): 2,
        ("reply", "open step close"): 2,
        ("turn", "open step close"): 2,
    }
    assert by_prompt(result, f"rewards/{name}", "score") == {
        "done": (2.5, 2.5),
        "turns": (7, -93),
        "reply": (1, -99),
        "turn": (1, -99),
    }
    assert result.metric(f"train/rewards/{name}/mean") == [(2.5 + 7 + 1 + 1) / 4]


@pytest.mark.parametrize(
    "pay, flags, scores",
    [
        (-1, {}, [-2, -3, -4, -4]),
        (-1, dict(engine="ddp", gradient_accumulation_steps=2), [-2, -3, -4, -4]),
        (-1, dict(missing_eos_penalty=0), [-2, -3, -1, -1]),
        (-1, dict(missing_eos_score=-9), [-2, -9, -9, -9]),
        (1, {}, [2, 3, 1, 1]),
    ],
)
def test_running_out_of_tokens_is_no_way_around_a_games_charges(pay, flags, scores, play):
    """The last two episodes get one step, and the worst total is that of the three steps of the second."""
    rows = [game("done", [pay] * 2), game("turns", [pay] * 4)]
    rows += [game("reply", [pay] * 4, "." * 10), game("turn", [pay] * 4, "." * 9)]
    found = by_prompt(play("Scripted", rows, **flags), "score", "rewards/Scripted")
    assert [found[row["prompt"]] for row in rows] == list(zip(scores, [2 * pay, 3 * pay, pay, pay], strict=True))


@pytest.mark.parametrize("name", ["Scripted", "Waiting"])
@pytest.mark.parametrize("fails", ["init", "step", "close"])
def test_each_object_is_closed_once_when_one_raises(name, fails, play):
    rows = [game("first-and-longest", [1, 1]), game("the-second", [1], fails=fails), game("third", [1, 1])]
    result = play(name, rows, check=False)
    assert result.code == 1 and f"{fails} is down" in result.stderr.splitlines()[-1]
    seen = lives(result)
    assert seen.total() == (2 if fails == "init" else 6)
    assert all(events.endswith("close") and events.count("close") == 1 for _, events in seen)


def test_async_objects_step_and_close_side_by_side(play):
    """None of the four calls returns before all have begun."""
    result = play("Meeting", [game("one", [1, 1]), game("two", [1, 1])])
    assert lives(result) == {("one", "open step step close"): 2, ("two", "open step step close"): 2}


def test_the_last_reply_reaches_the_reward_functions_but_not_the_policy(play, classes):
    """The reply has more tokens than the response may have."""
    reply = "Well done, and goodbye."
    result = play("Scripted", [game("Hi", [0.25], reply)], reward_fn=f"{classes}:length", reward_weights=[10])
    assert by_prompt(result, "completion", "score") == {"Hi": ("Hello" + reply, 10 * (5 + 23) + 0.25)}
    assert result.metric("train/completions/mean_length") == [2]
    assert result.metric("train/val/contain_eos_token") == [1]


@pytest.mark.parametrize(
    "returned, cause",
    [
        ("'Go on'", "(reply, reward, done)"),
        ("('Go on', None, False)", "not None"),
        ("('Go on', float('nan'), False)", "not nan"),
        ("(None, 0, False)", "answer with text"),
    ],
)
def test_a_step_that_returns_something_else_stops_the_run(returned, cause, play):
    assert_refused(play("Returns", [dict(prompt="Hi", result=returned)], check=False), "--env_fn", "row 1", cause)


# ---- Training, on a random policy ------------------------------------------------------------------------------------


@pytest.fixture(scope="module")
def vowels(world, classes):
    flags = world.flags("grpo", reward_model_path=None, reward_fn=None, env_fn=f"{classes}:Vowels")
    return flags | dict(response_length=30, total_episodes=48, log_completions=True)


@pytest.fixture(scope="module")
def whole(vowels, tmp_path_factory):
    return run("grpo", tmp_path_factory.mktemp("whole"), vowels)


def test_two_processes_train_the_weights_of_one(vowels, whole, tmp_path):
    assert min(whole.metric("train/grad_norm")) > 0.01 and min(whole.metric("train/completions/mean_turns")) > 1
    assert_same_run(run("grpo", tmp_path, vowels | dict(per_device_train_batch_size=4), "ddp"), whole)


def test_a_resume_is_exact(vowels, whole, tmp_path):
    late = whole.lines("completions/step-2.jsonl")[0]["prompt"]
    stopped = run("grpo", tmp_path, vowels, env={"BREAK_AT": late}, check=False)
    assert stopped.code == 1 and "checkpoint-1" in stopped.stderr.splitlines()[-1]
    resumed = run("grpo", tmp_path, vowels | dict(resume=True))
    assert "resuming from" in resumed.stdout
    assert resumed.lines("completions/step-3.jsonl") == whole.lines("completions/step-3.jsonl")
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
