"""A layout with one meaning trains as meant. One with several stops the run, until a flag picks one."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, assert_refused, run, run_command, tool
from reading import assistant, chat, command, read_all, show, system, user
from stand_ins import CALL, RESULT, TOOL, stand_in
from tiny import write_rows
from transformers import AutoTokenizer

FUNCTION = {"name": "tides", "arguments": '{"port": "Brest"}'}
TOOL_CHAT = [user("q"), assistant("", tool_calls=[CALL]), RESULT, assistant("4")]
PLAIN, PAIR = {"prompt": "q", "completion": " 4"}, {"prompt": chat("q"), "chosen": "4", "rejected": "5"}
CHAT_PAIR = {"prompt": chat("q"), "chosen": [assistant("4")], "rejected": [assistant("5")]}
CORRECTED = {"messages": [user("q"), assistant("3", weight=0), *chat("r", "4")]}
HH = {"chosen": "q\n\nAssistant: 4", "rejected": "q\n\nAssistant: 5"}


def said(*turns, role="role", content="content"):
    return [{role: speaker, content: text} for speaker, text in turns]


def flagged(**flag):
    return {"messages": [user("q"), assistant("3", **flag), *chat("r", "4")]}


def case(given, by_hand, flags="", script="sft", model="brief"):
    """`flags` is the choice that the user must add to the printed command, if there is one to make."""
    return dict(given=given, by_hand=by_hand, flags=flags.split(), script=script, model=model)


CASES = {
    "loss_flag": case([flagged(loss=False), flagged(train=False)], [CORRECTED] * 2),
    "function_call": case(
        [{"messages": [user("q"), assistant("So", function_call=FUNCTION)]}],
        [{"messages": [user("q"), assistant("So", tool_calls=[CALL])]}],
    ),
    "function_call_only": case(
        [{"messages": [user("q"), {"role": "assistant", "function_call": FUNCTION}], "functions": [TOOL["function"]]}],
        [{"messages": TOOL_CHAT[:2], "tools": [TOOL]}],
    ),
    "role_names": case(
        [
            {"messages": said(("Human", "q"), ("bot", "4"))},
            {"messages": said(("user", "q"), ("tool_call", json.dumps(FUNCTION)), ("tool_response", "1"), ("ai", "4"))},
            {"messages": said(("user", "q"), ("assistant", "So"), *[("tool_call", json.dumps(FUNCTION))] * 2)},
        ],
        [
            {"messages": chat("q", "4")},
            {"messages": [*TOOL_CHAT[:2], RESULT | {"content": "1"}, assistant("4")]},
            {"messages": [user("q"), assistant("So", tool_calls=[CALL] * 2)]},
        ],
    ),
    "sharegpt_tools": case(
        [
            {
                "conversations": said(
                    *[("human", "q"), ("function_call", json.dumps(FUNCTION)), ("observation", "Result 1405")],
                    ("gpt", "4"),
                    role="from",
                    content="value",
                ),
                "tools": json.dumps([TOOL["function"]]),
            }
        ],
        [{"messages": TOOL_CHAT, "tools": [TOOL]}],
    ),
    "bare_call_and_object": case(
        [
            {
                "messages": [
                    user("q"),
                    assistant(None, tool_calls=[FUNCTION]),
                    RESULT | {"content": {"a": 1}},
                    assistant(4),
                ]
            }
        ],
        [{"messages": [*TOOL_CHAT[:2], RESULT | {"content": '{"a": 1}'}, assistant("4")]}],
    ),
    "value_parts": case(
        [{"messages": chat([{"type": "text", "value": "q"}], [{"type": "text", "value": "4"}])}],
        [{"messages": chat("q", "4")}],
    ),
    "history": case(
        [{"instruction": "r", "input": "", "output": "4", "history": history} for history in ([["q", "3"]], [])],
        [{"messages": chat("q", "3", "r", "4")}, {"messages": chat("r", "4")}],
    ),
    "history_of_a_pair": case(
        [{"instruction": "r", "chosen": "4", "rejected": "5", "history": [["q", "3"]], "system": "s"}],
        [PAIR | {"prompt": [system("s"), *chat("q", "3", "r")]}],
        script="dpo",
    ),
    "chat_as_text.csv": case([CHAT_PAIR], [CHAT_PAIR], script="dpo"),
    "chat_as_json": case([{"messages": json.dumps(chat("q", "4"))}], [{"messages": chat("q", "4")}]),
    "chat_as_numpy_prints_it": case(
        [{"messages": f"[{user('q')}\n {assistant('4')}]"}], [{"messages": chat("q", "4")}]
    ),
    "turn_pairs": case(
        [{"conversation": [{"human": "q", "assistant": "3"}, {"assistant": "4", "human": "r"}]}],
        [{"messages": chat("q", "3", "r", "4")}],
    ),
    "prompt_inside_a_pair": case([HH], [{"prompt": "q\n\nAssistant:"}], script="rloo"),
    "missing_prompt": case([{"chosen": "It is 4", "rejected": "It is 5"}, PAIR], [PAIR], script="dpo"),
    "question_and_answer": case([{"Question": "q", "Answer": " 4"}], [PLAIN]),
    "question_online": case([{"question": "q", "answer": "4"}], [{"prompt": "q"}], script="grpo"),
    "question_of_a_pair": case(
        [{"query": "q", "chosen": "4", "rejected": "5"}], [PAIR | {"prompt": "q"}], script="dpo"
    ),
    "thanks_after_an_answer": case([PAIR | {"chosen": [assistant("4"), user("Thanks")]}], [PAIR], script="dpo"),
    "conversations_beside_a_prompt": case(
        [{"prompt": "q", "conversations": chat("q", "4")}], [{"messages": chat("q", "4")}]
    ),
    # These have more than one meaning.
    "kto_label": case(
        [{"messages": chat("q", answer), "label": answer == "4"} for answer in "34"],
        [{"messages": chat("q", "4")}],
        "--keep label=true",
    ),
    "input_appended": case([PLAIN | {"input": "r"}], [PLAIN | {"prompt": "q\n\nr"}], "--append input"),
    "input_dropped": case([PLAIN | {"input": "r"}], [PLAIN], "--drop input"),
    "input_online": case([{"prompt": "q", "input": [1]}], [{"prompt": "q"}], "--rename input=NAME", "rloo"),
    "alpaca_with_text": case([{"instruction": "q", "input": "r", "text": "qr4"}], [{"text": "qr4"}], "--drop input"),
    "system_as_text": case([PLAIN | {"system": "s"}], [PLAIN | {"prompt": "s\n\nq"}], "--prepend system"),
    "system_as_a_message": case([PLAIN | {"system": "s"}], [PLAIN | {"prompt": [system("s"), user("q")]}], "--as_chat"),
    "system_of_transcripts": case(
        [HH | {"system": "s"}], [{side: f"s\n\n{text}" for side, text in HH.items()}], "--prepend system", "dpo"
    ),
    "two_systems": case(
        [{"messages": [system("s"), *chat("q", "4")], "system": "t"}],
        [{"messages": [system("s"), *chat("q", "4")]}],
        "--drop system",
    ),
    "class_label": case([{"text": f"a{n}", "label": n} for n in (0, 1)], [{"text": "a1"}], "--keep label=1"),
    "no_prompt": case(
        [{"chosen": "the cat sat", "rejected": "the car sat"}],
        [{"prompt": "the", "chosen": " cat sat", "rejected": " car sat"}],
        "--shared_start",
        "dpo",
    ),
    "prompt_outside_whole_chats": case(
        [{"prompt": "r", "chosen": chat("q", "4"), "rejected": chat("q", "5")}], [PAIR], "--drop prompt", "dpo"
    ),
    "other_prompt": case([{"title": "q", "completion": " 4", "url": "u"}], [PLAIN], "--rename title=prompt"),
    "two_answers": case([{"prompt": "q", "answer": "3", "solution": " 4"}], [PLAIN], "--rename solution=completion"),
    "other_role": case(
        [{"messages": said(("client", "q"), ("assistant", "4"))}],
        [{"messages": chat("q", "4")}],
        "--rename client=user",
    ),
    "other_key": case(
        [{"messages": [user("q", name="n"), assistant("4")]}], [{"messages": chat("q", "4")}], "--drop name"
    ),
    "tools_left_out": case(
        [{"messages": chat("q", "4"), "tools": [TOOL]}], [{"messages": chat("q", "4")}], "--drop tools", model="smollm2"
    ),
    "reasoning_left_out": case(
        [{"messages": [user("q"), assistant("4", thinking="So")]}, {"messages": chat("q", "<think>So</think>\n4")}],
        [{"messages": chat("q", "4")}] * 2,
        "--no_reasoning",
        model="deepseekv3_v2",
    ),
    "system_left_out": case(
        [{"messages": [system("s"), *chat("q", "4")]}],
        [{"messages": chat("s\n\nq", "4")}],
        "--system_to_user",
        model="system_last",
    ),
    "call_text_left_out": case(
        [{"messages": [user("q"), assistant("So", tool_calls=[CALL])]}],
        [{"messages": TOOL_CHAT[:2]}],
        "--no_call_text",
        model="llama3_1",
    ),
}
HOPELESS = {
    "no row is left: 1 left out (labelled false)": {"messages": chat("q", "3"), "label": False},
    "row 1: a message has a part of type image": {"messages": chat([{"type": "image"}], "4")},
    "row 1: `prompt` holds neither text nor messages": {"prompt": ["a", "b"], "completion": ["c", "d"]},
    "is neither JSON nor a Python literal": {"messages": str(chat("q", "4"))[:-9]},
    "row 1: `rejected` has no message of the assistant": PAIR | {"rejected": chat("5")},
    "row 1: a message of the user has no `content`": {"messages": [{"role": "user"}, assistant("4")]},
    "row 1: a message's `weight` is 0.5": flagged(weight=0.5),
    "row 1: a message has two values for `weight`": flagged(weight=1, loss=False),
}


def advice(result):
    return shlex.split("".join(re.findall(r"`python ([^`]+)`", result.stderr)))


def converted(result):
    return shlex.split(result.stdout.partition("--dataset_name")[2])[0] if result.code == 0 else "nothing.jsonl"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder")
    for name in {each["model"] for each in CASES.values()} | {"deepseekv3"}:
        stand_in(name, folder / name, weights=True)
    return folder


@pytest.fixture(scope="module")
def as_given(folder):
    commands = {}
    for name, each in CASES.items():
        if name.endswith(".csv"):
            pd.DataFrame(each["given"]).to_csv(data := folder / name, index=False)
        else:
            data = write_rows(folder / f"{name}.jsonl", each["given"])
        commands[name] = command(each["script"], folder / each["model"], data)
    return read_all(commands)


@pytest.fixture(scope="module")
def conversions(folder, as_given):
    """The converter as a user runs it: the printed command with the case's choice, or else with no flag."""
    commands = {}
    for name, each in CASES.items():
        data = folder / (name if name.endswith(".csv") else f"{name}.jsonl")
        commands[name] = (advice(as_given[name]) or [ROOT / "tools/convert_data.py", data]) + each["flags"]
    for i, (words, row) in enumerate(HOPELESS.items()):
        commands[words] = [ROOT / "tools/convert_data.py", write_rows(folder / f"hopeless{i}.jsonl", [row])]
    with contextlib.chdir(folder):
        return read_all(commands)


@pytest.fixture(scope="module")
def readings(folder, conversions):
    """By script and model, one file has each case's converted rows and then its rows by hand."""
    files, places = {}, {}
    for name, each in CASES.items():
        if (path := folder / converted(conversions[name])).exists():
            rows = files.setdefault(key := (each["script"], each["model"]), [])
            ours = [json.loads(line) for line in path.read_text().splitlines()]
            places[name] = key, len(rows), len(rows) + len(ours), len(rows) + len(ours) + len(each["by_hand"])
            rows += ours + each["by_hand"]
    paths = {key: write_rows(folder / f"{'-'.join(key)}.jsonl", rows) for key, rows in files.items()}
    read = read_all({key: command(key[0], folder / key[1], path) for key, path in paths.items()}, each_row=True)
    return {name: (read[key].rows[a:b], read[key].rows[b:c]) for name, (key, a, b, c) in places.items()}


def tokens(rows):
    return [[row[key] for key in ("prompt", "responses", "masks")] for row in rows]


@pytest.mark.parametrize("name", [name for name in CASES if not CASES[name]["flags"]])
def test_a_layout_with_one_meaning_trains_unasked(name, as_given, readings):
    assert as_given[name].code == 0, as_given[name].stderr
    assert "tools/convert_data.py wrote" in as_given[name].stdout
    rows = [row for row in as_given[name].rows if row != "skipped for no `prompt`, which other rows have"]
    assert tokens(rows) == tokens(readings[name][1])


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name]["flags"]])
def test_a_choice_stops_the_script_which_names_the_command_and_the_flag(name, as_given):
    flags = " ".join(CASES[name]["flags"]).replace("=1", "=VALUE").replace("=user", "=ROLE")
    flags = re.sub("title=|solution=", "COLUMN=", flags)
    assert_refused(as_given[name], f"{name}.jsonl: row 1", "convert_data.py", flags)


@pytest.mark.parametrize("name", CASES)
def test_the_converters_own_command_gives_the_rows_that_were_meant(name, conversions, readings):
    assert conversions[name].code == 0, conversions[name].stderr
    ours, by_hand = readings[name]
    assert tokens(ours) == tokens(by_hand)


def test_reward_functions_still_get_the_answer(as_given, readings):
    assert as_given["question_online"].rows[0]["columns"]["answer"] == "4"
    assert readings["question_online"][0][0]["columns"]["answer"] == "4"


def test_an_answer_that_was_read_under_another_name_is_not_called_unread(as_given):
    assert "not read: []" in as_given["question_and_answer"].stdout


def test_by_hand_a_boolean_label_keeps_the_true_rows_unless_it_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [PLAIN | {"completion": answer, "label": answer == "4"} for answer in "34"]
    words = [ROOT / "tools/convert_data.py", write_rows(Path("rows.jsonl"), rows)]
    kept, left = read_all({"kept": words, "left": [*words, "--leave", "label"]}).values()
    assert json.loads(Path(converted(kept)).read_text()) == PLAIN | {"completion": "4"}
    assert Path(converted(left)).read_text() == Path("rows.jsonl").read_text()


@pytest.mark.parametrize("words", HOPELESS)
def test_what_cannot_be_converted_is_named_and_leaves_no_file(words, conversions, folder):
    assert_refused(conversions[words], words)
    assert not list(folder.glob("converted/hopeless*"))


def test_a_template_that_wants_arguments_as_text(folder, tmp_path):
    data, out = write_rows(tmp_path / "rows.jsonl", [{"messages": TOOL_CHAT[:2]}]), tmp_path / "out.jsonl"
    convert = [ROOT / "tools/convert_data.py", data, "--arguments_as_text", "--out", out]
    [row] = read_all({"convert": convert, "read": command("sft", folder / "deepseekv3", out)})["read"].rows
    assert '```json\n{"port": "Brest"}\n```' in show(AutoTokenizer.from_pretrained(folder / "deepseekv3"), row)


def test_a_folders_splits_train_and_evaluate_after_the_advice(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my data").mkdir()
    for split, answer in [("train", "4"), ("test", "5")]:
        pd.DataFrame([{"messages": said(("client", "q"), ("gpt", answer))}]).to_parquet(f"my data/{split}.parquet")
    flags = dict(model_name_or_path=folder / "brief", dataset_name="my data", max_steps=1)
    flags |= dict(eval_dataset_name="my data", dataset_eval_split="test")
    for flag, split in [("dataset_name", "train"), ("eval_dataset_name", "test")]:
        words = advice(run("sft", tmp_path / "run", flags, check=False))
        flags[flag] = converted(run_command([*words, "--rename", "client=user"], check=True))
        assert flags[flag] == f"converted/my_data-{split}.jsonl"
    assert "assistant\\n[[4<|im_end|>]]" in run("sft", tmp_path / "run", flags).stdout
    assert json.loads(Path(flags["eval_dataset_name"]).read_text()) == {"messages": chat("q", "5")}


def test_neither_the_input_nor_another_datasets_output_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Path(name).mkdir()
        write_rows(Path(name, "train.jsonl"), [{"question": name, "completion": "4", "id": 1}])
    lines = ["a/train.jsonl", "b/train.jsonl", "a/train.jsonl", "converted/train.jsonl --drop id"]
    lines += ["a/train.jsonl --out b/../a/train.jsonl", "a --out a/train.jsonl"]
    lines += ["b/train.jsonl --out converted/train.jsonl"]
    *done, same, inside, other = read_all(
        {i: [ROOT / "tools/convert_data.py", *x.split()] for i, x in enumerate(lines)}
    ).values()
    assert [converted(each) for each in done] == [f"converted/train{end}.jsonl" for end in ("", "-2", "", "-3")]
    assert_refused(same, "is the input")
    assert_refused(inside, "is the input")
    assert_refused(other, "--out converted/train.jsonl exists")
    assert json.loads(Path("a/train.jsonl").read_text())["question"] == "a"
    assert json.loads(Path("converted/train.jsonl").read_text()) == {"prompt": "a", "completion": "4", "id": 1}


def test_a_misspelt_column_is_refused(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "q", "context": "r"}])
    assert_refused(tool("convert_data", data, "--append", "contxt", check=False), "no column `contxt`")


def test_a_script_on_its_own_runs_the_installed_converter(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tools", "site/onefile_rlhf/tools")
    shutil.copy(ROOT / "sft.py", ".")
    Path("tools").mkdir()  # the user's own
    Path("tools/__init__.py").touch()
    flags = dict(model_name_or_path=folder / "brief", dataset_name=write_rows(Path("rows.jsonl"), [flagged(loss=0)]))
    site = str(tmp_path / "site")
    installed = dict(env={"PYTHONPATH": site}, before=f"import sys; sys.path.append({site!r})")
    result = run(tmp_path / "sft.py", tmp_path / "run", flags, **installed)
    assert re.findall(r"\[\[(.*?)]]", result.stdout)[1:] == ["4<|im_end|>"]
    assert [json.loads(path.read_text())["messages"] for path in Path("run/converted").iterdir()] == [
        CORRECTED["messages"]
    ] * 2
