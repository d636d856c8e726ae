"""Each flag that a refusal offers is followed, and then the script takes the data."""

import contextlib
import re
import shlex

import pytest
from reading import assistant, chat, command, read_all, system, user
from stand_ins import CALL, RESULT, TOOL, stand_in
from tiny import save, write_rows

PLAIN = {"prompt": "q", "completion": "4"}
CHAT = {"messages": chat("q", "4")}
WITH_SYSTEM = {"messages": [system("s"), *chat("q", "4")]}
ALPACA = {"instruction": "q", "input": "r", "output": "4"}
CALLING = [user("q"), assistant("", tool_calls=[CALL])]


def case(row, choices, script="sft", model="brief", **fillings):
    """How many `choices` the refusal must offer, and what a user would write for each word in capitals."""
    return dict(row=row, choices=choices, script=script, model=model, fillings=dict(NAME="extra") | fillings)


CASES = {
    "input": case(PLAIN | {"input": "r"}, 4),
    "input beside a chat": case(CHAT | {"input": "r"}, 4),
    "input beside a text": case(ALPACA | {"text": "qr4"}, 5),
    "input beside a label that is read": case({"prompt": "q", "input": "r", "label": "4"}, 4, "rloo"),
    "system": case(PLAIN | {"system": "s"}, 5),
    "system beside a text": case({"text": "ab", "system": "s"}, 4),
    "system beside transcripts": case(
        {"chosen": "\n\nAssistant: a", "rejected": "\n\nAssistant: b", "system": "s"}, 4, "dpo"
    ),
    "system with no template": case(ALPACA | {"system": "s"}, 4, model="no template"),
    "two systems": case(WITH_SYSTEM | {"system": "t"}, 2),
    "history": case(CHAT | {"history": [["a", "b"]]}, 2),
    "history as text": case(PLAIN | {"history": "before"}, 4),
    "boolean label": case(PLAIN | {"label": True}, 3),
    "class label": case({"text": "ab", "label": 2}, 3, VALUE="2"),
    "tools beside text": case(PLAIN | {"tools": [TOOL]}, 3),
    "tools twice": case(CHAT | {"tools": [TOOL], "functions": [TOOL]}, 2),
    "images": case(PLAIN | {"images": ["a.png"]}, 1),
    "no prompt": case({"title": "q", "completion": "4"}, 1, COLUMN="title"),
    "no completion": case({"prompt": "q", "body": "4"}, 1, COLUMN="body"),
    "no rejected": case({"prompt": "q", "chosen": "4", "worse": "5"}, 1, "reward_model", COLUMN="worse"),
    "a chat under another name": case({"dialog": chat("q", "4")}, 1),
    "a prompt under another name": case({"task": "q", "level": 1}, 1, "ppo", COLUMN="task"),
    "a text under another name": case({"body": "ab"}, 1, COLUMN="body"),
    "two texts under other names": case({"title": "ab", "body": "c"}, 2, COLUMN="title", OTHER="body"),
    "a pair with no prompt": case({"title": "q", "chosen": "a b", "rejected": "a c"}, 2, "dpo", COLUMN="title"),
    "a prompt outside whole chats": case(
        {"prompt": "r", "chosen": chat("q", "4"), "rejected": chat("q", "5")}, 1, "dpo"
    ),
    "text as messages": case({"messages": "ab"}, 1),
    "text as messages, online": case({"messages": "ab"}, 1, "grpo"),
    "messages as text": case({"text": chat("q", "4")}, 1),
    "messages as an instruction": case({"instruction": chat("q"), "output": "4"}, 1),
    "unknown role": case({"messages": [{"role": "the client", "content": "q"}, assistant("4")]}, 1, ROLE="user"),
    "no role": case({"messages": [{"who": "user", "content": "q"}, assistant("4")]}, 1, KEY="who"),
    "unknown key": case({"messages": [user("q", mood="calm"), assistant("4")]}, 1),
    "unknown key of a turn": case({"conversation": [{"human": "q", "assistant": "4", "score": 5}]}, 1),
    "text under another key": case({"messages": [user("q"), {"role": "assistant", "text": "4"}]}, 1),
    "weight": case({"messages": [user("q"), assistant("4", weight=0.5)]}, 1),
    "weight under another name": case({"messages": [user("q"), assistant("4", loss=0.5)]}, 1),
    "two weights": case({"messages": [user("q"), assistant("4", weight=1, loss=False)]}, 1),
    "options that are no object": case(CHAT | {"chat_template_kwargs": [1]}, 1),
    "tools left out": case(CHAT | {"tools": [TOOL]}, 1, model="smollm2"),
    "functions left out": case(CHAT | {"functions": [TOOL["function"]]}, 1, model="smollm2"),
    "reasoning left out": case({"messages": chat("q", "<think>So</think>4")}, 1, model="deepseekv3_v2"),
    "two parts left out": case(
        {"messages": [user("q"), assistant("4", thinking="So")], "tools": [TOOL]}, 1, model="smollm2"
    ),
    "system left out": case(WITH_SYSTEM, 1, model="system_last"),
    "system column left out": case(CHAT | {"system": "s"}, 1, model="system_last"),
    "Alpaca's system left out": case(ALPACA | {"system": "s"}, 1, model="system_last"),
    "system refused": case({"prompt": [system("s"), user("q")]}, 1, "rloo", model="gemma"),
    "text of a call left out": case({"messages": [user("q"), assistant("So", tool_calls=[CALL])]}, 1, model="llama3_1"),
    "arguments": case({"messages": CALLING}, 1, model="deepseekv3"),
    "arguments, online": case({"messages": [*CALLING, RESULT]}, 1, "rloo", model="deepseekv3"),
}


def offered(result, fillings):
    """The command that a refusal prints, once with each of its choices."""
    found = re.search(r"run `python ([^`]+)` with (.*)", result.stderr)
    commands = []
    for choice in found[2].split(", or ") if found else []:
        flags = re.split(" (?:to|if|for|with) ", choice)[0]
        flags = re.sub("[A-Z]{3,}", lambda word: fillings[word[0]], flags)
        commands.append(shlex.split(f"{found[1]} {flags}"))
    return commands


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """By case: the refusal, and for each choice the converter's result and then the script's."""
    folder = tmp_path_factory.mktemp("my advice")
    for name in {each["model"] for each in CASES.values()} - {"no template"}:
        stand_in(name, folder / name)
    save(folder / "no template")

    def script_on(name, data):
        return command(CASES[name]["script"], folder / CASES[name]["model"], data)

    files = {name: write_rows(folder / f"{name}.jsonl", [each["row"]]) for name, each in CASES.items()}
    refusals = read_all({name: script_on(name, path) for name, path in files.items()})
    commands = {}
    for name, each in CASES.items():
        for i, words in enumerate(offered(refusals[name], each["fillings"])):
            commands[name, i, "converter"] = [*words, "--out", folder / f"{name} {i}.jsonl"]
            commands[name, i, "script"] = script_on(name, folder / f"{name} {i}.jsonl")
    with contextlib.chdir(folder):
        return refusals, commands, read_all(commands)


@pytest.mark.parametrize("name", CASES)
def test_every_offered_flag_works(name, followed):
    refusals, commands, results = followed
    keys = [key for key in commands if key[0] == name]
    assert len(keys) == 2 * CASES[name]["choices"], refusals[name].stderr
    for key in keys:
        assert results[key].code == 0, (commands[name, key[1], "converter"][2:], results[key].stderr)
        assert key[2] == "converter" or "1 whole" in results[key].stdout


def test_the_advised_length_and_split_work(tmp_path):
    model = save(tmp_path / "model")
    long = write_rows(tmp_path / "long.jsonl", [{"prompt": "q" * 300}])
    wrapped = write_rows(tmp_path / "wrapped.json", [{"test": [PLAIN], "validation": [PLAIN] * 2}])
    too_long, no_split = read_all({0: command("ppo", model, long), 1: command("sft", model, wrapped)}).values()
    length = re.search(r"leaves (\d+): .*--max_prompt_length", too_long.stderr)[1]
    commands = [command("ppo", model, long, max_prompt_length=length)]
    commands += [[*words, "--out", tmp_path / f"{i}.jsonl"] for i, words in enumerate(offered(no_split, {}))]
    cut, test, validation = read_all(dict(enumerate(commands))).values()
    assert len(cut.rows[0]["prompt"]) == 252
    assert "1 unchanged" in test.stdout and "2 unchanged" in validation.stdout
