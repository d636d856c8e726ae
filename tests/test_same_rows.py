"""Seeded rows get the same ids from a script, from the converter, and from the release whose runs must still resume."""

import json
import os
import random
import subprocess

import pytest
from helpers import ROOT
from reading import assistant, command, outcomes, read_all, system, user
from stand_ins import CALL, RESULT, TEMPLATES, TOOL, stand_in
from tiny import CHATML, make_model, make_sentencepiece_tokenizer, make_tokenizer, save, write_rows

RELEASE = "2f3e065"
WORDS = ["a", "cat", "hello", "l", "c", " ", " ", "\n", "\n\n", "é", "42", "?", "assistant"] * 6
ODD_WORDS = ["<eos>", "<bos>", "<|end|>", "<|im_end|>", "<think>", "</think>", "~%HERE%~", "\ufdd0", "l" * 150]
SMALL = ["no template", "bos", "sentencepiece"]  # beside the stand-ins for real models
FAMILIES = ["brief", "qwen2_5", "qwen3", "llama3_1", "gemma3", "gptoss", "glm4moe", "mistral", "phi4", "cohere2"]
# A script, its model, and flags. Between them they ask for every kind of row.
RUNS = [(script, name, {}) for script in ("sft", "dpo", "reward_model", "rloo") for name in SMALL + FAMILIES]
RUNS += [("sft", name, {}) for name in TEMPLATES[::4] if name not in FAMILIES]
for name in ("bos", "sentencepiece"):
    RUNS += [(script, name, dict(max_length=70, max_prompt_length=50)) for script in ("sft", "dpo", "reward_model")]
    RUNS += [("sft", name, dict(train_on_prompt=True)), ("grpo", name, dict(max_prompt_length=30))]
RUNS += [("grpo", "qwen2_5", dict(max_prompt_length=60))]
IDS = [" ".join([script, name, *flags]) for script, name, flags in RUNS]


def text(rng):
    return "".join(rng.choices(WORDS + ODD_WORDS[: rng.choice([0, 0, 0, 99])], k=rng.choice([1, 2, 3, 5, 9])))


def opening(rng):
    """A chat that ends with the user's turn."""
    messages = [system(text(rng))] if rng.random() < 0.3 else []
    for _ in range(rng.choice([0, 0, 1, 2])):
        messages += [user(text(rng)), assistant(text(rng))]
    return [*messages, user(text(rng))]


def plain_row(rng, script):
    if rng.random() < 0.35:
        prompt, chosen, rejected = text(rng), text(rng), text(rng)
    else:
        prompt, chosen, rejected = opening(rng), [assistant(text(rng))], [assistant(text(rng))]
    rows = [{"prompt": prompt, "chosen": chosen, "rejected": rejected, "margin": 1.5, "id": 7}]
    if script not in ("dpo", "reward_model"):
        rows += [{"Prompt": prompt, "completion": chosen, "answer": "007"}]
        if isinstance(prompt, list):
            rows += [{"messages": prompt + chosen, "system": ""}]
        elif script == "sft":
            rows += [{"text": prompt + chosen}]
    return rng.choice(rows)


def other_rows(rng):
    """One row of each layout that the release took, and that a script now leaves to the converter."""
    prompt = opening(rng)
    chosen, rejected = [assistant(text(rng))], [assistant(text(rng))]
    pair = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    speakers = {"user": "human", "assistant": "gpt", "system": "system"}
    sharegpt = [{"from": speakers[each["role"]], "value": each["content"]} for each in prompt + chosen]
    call = assistant(None, tool_calls=[CALL | {"function": {"name": "tides", "arguments": '{"port": "Brest"}'}}])
    hh = f"\n\nHuman: {text(rng)}\n\nAssistant:"
    return [
        {"conversations": sharegpt, "id": 1},
        {"conversations": sharegpt[:-1], "chosen": sharegpt[-1], "rejected": text(rng)},
        {"prompt": text(rng), "conversations": sharegpt, "answer": "4", "chosen": 1, "rejected": 2.5},
        {"text": text(rng) + "<eos>", "conversations": sharegpt},
        {"instruction": text(rng), "input": rng.choice(["", text(rng)]), "output": text(rng), "history": []},
        {"instruction": text(rng), "chosen": text(rng), "rejected": text(rng), "system": text(rng)},
        {"chosen": hh + text(rng), "rejected": hh + text(rng), "margin": "2"},
        {"chosen": prompt + chosen, "rejected": prompt + rejected, "ref_chosen_logps": -1, "ref_rejected_logps": -2},
        {"prompt": prompt[-1]["content"], "chosen": prompt + chosen, "rejected": prompt + rejected, "messages": prompt},
        {"messages": [*prompt, assistant(text(rng), weight=False), *opening(rng)[-1:], *chosen, user("Thanks")]},
        {"messages": [user([{"type": "text", "text": text(rng)}]), *chosen], "system": text(rng), "label": None},
        {"prompt": text(rng), "completion": '{"role": "assistant", "content": "a"}', "tools": None},
        {"prompt": [], "completion": prompt + chosen},
        {"prompt": text(rng), "label": True, "answer": float("nan"), "chat_template_kwargs": {"a": 1}},
        pair | {"prompt": [*prompt, assistant("So")]},
        pair | {"prompt": prompt[-1:], "system": text(rng), "chat_template_kwargs": '{"enable_thinking": false}'},
        pair | {"prompt": [user("q")], "system": "s"},  # which is shorter than a template's own system message
        pair | {"chosen": [call, RESULT, *chosen], "tools": json.dumps([TOOL])},
        pair | {"chosen": [assistant(text(rng), reasoning_content=text(rng), name=None)]},
        pair | {"prompt": [], "chosen": [assistant(" ")], "input": "which a skipped row may have"},
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("same")
    sentencepiece = make_sentencepiece_tokenizer()
    sentencepiece.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    sentencepiece.chat_template = CHATML
    tokenizers = [make_tokenizer(), make_tokenizer(add_bos=True, template="<bos>" + CHATML), sentencepiece]
    for name, tokenizer in zip(SMALL, tokenizers, strict=True):
        save(folder / name, make_model("llama", len(tokenizer)), tokenizer)
    for name in {name for _, name, _ in RUNS} - set(SMALL):
        stand_in(name, folder / name)
    return folder


@pytest.fixture(scope="module")
def given(folder):
    """For each run, 20 rows in TRL's plain form, and then those in other layouts."""
    rows = {}
    for key, (script, _, _) in zip(IDS, RUNS, strict=True):
        rng = random.Random(key)
        rows[key] = [plain_row(rng, script) for _ in range(20)] + other_rows(rng)
        write_rows(folder / f"{key}.jsonl", rows[key])
    return rows


def commands(folder, scripts):
    lines = {}
    for key, (script, name, flags) in zip(IDS, RUNS, strict=True):
        lines[key] = command(scripts / f"{script}.py", folder / name, folder / f"{key}.jsonl", **flags)
    return lines


@pytest.fixture(scope="module")
def read(folder, given):
    """Each row as the script reads the user's file, as it reads the converted file, and with the converter's ids."""
    results = read_all(commands(folder, ROOT), each_row=True, all_by_tool=True)
    assert all(len(each.passes) == 3 for each in results.values()), [each.stderr for each in results.values()]
    return {key: [outcomes(records) for records in each.passes] for key, each in results.items()}


@pytest.fixture(scope="module")
def released(folder, given):
    for script in {script for script, _, _ in RUNS}:
        source = subprocess.run(["git", "show", f"{RELEASE}:{script}.py"], cwd=ROOT, capture_output=True)
        if source.returncode:
            (pytest.fail if os.getenv("REQUIRE_ENGINES") else pytest.skip)("needs the repository's history")
        (folder / f"{script}.py").write_bytes(source.stdout)
    return {key: each.rows for key, each in read_all(commands(folder, folder)).items()}


def as_fingerprinted(row):
    """The text whose checksum a run keeps, in which the order of keys counts."""
    if isinstance(row, dict):
        return json.dumps(row)
    return row.split()[0]  # "skipped" or "error:"


@pytest.mark.parametrize("key", IDS)
def test_a_row_that_a_script_reads_itself_gets_the_converters_ids(key, given, read):
    for record, direct, converted, by_tool in zip(given[key], *read[key], strict=True):
        for row in (direct, converted):
            assert row is None or as_fingerprinted(row) == as_fingerprinted(by_tool), (record, row, by_tool)


@pytest.mark.parametrize("script", ["sft", "dpo", "reward_model", "rloo"])
def test_most_rows_are_plain_and_the_converter_makes_others_so(script, read):
    passes = [read[key] for key in IDS if key.startswith(f"{script} ")]
    direct = [isinstance(row, dict) for rows, _, _ in passes for row in rows[:20]]
    assert sum(direct) > 0.6 * len(direct)
    for name in ("bos", "sentencepiece", "llama3_1"):  # chats too, and not just text
        key = f"{script} {name}"
        assert sum(isinstance(row, dict) for row in read[key][0][:20]) >= 12, key
        assert sum(a is None and isinstance(b, dict) for a, b, _ in zip(*read[key], strict=True)) >= 3, key


@pytest.mark.parametrize("key", IDS)
def test_every_row_that_the_release_took_keeps_its_fingerprint(key, given, read, released):
    taken = 0
    for record, old, new in zip(given[key], released[key], read[key][2], strict=True):
        if as_fingerprinted(old) != "error:":
            assert as_fingerprinted(new) == as_fingerprinted(old), (record, new, old)
            taken += 1
    assert taken >= 5
