"""Seeded odd chats: each is trained on exactly the right tokens, or refused."""

import copy
import json
import random
import re

import pytest
from reading import command, read_all, show
from stand_ins import TOOL, stand_in
from tiny import write_rows
from transformers import AutoTokenizer

LIMIT = 400
MARKERS = ["<|im_end|>", "<|im_start|>", "<bos>", "~%HERE%~"]  # the last is the scripts' own
WORDS = [*MARKERS, "\n", "\n\n", " ", "assistant", "<|im_", "end|>", '"', "\\", "{{ x }}", "é", "😀", "a", "word"]
KEYS = {"system": [], "user": [], "assistant": ["tool_calls"], "tool": ["name"]}


def odd_text(rng):
    return "".join(rng.choices(WORDS, k=rng.choice([0, 1, 2, 3, 5, 8]))) + "long " * 90 * (rng.random() < 0.04)


def odd_chat(rng):
    messages = []
    for i in range(rng.randint(1, 7)):
        role = rng.choices([("user", "assistant")[i % 2], *KEYS, "human", "function"], [50, 3, 3, 3, 3, 0.5, 0.5])[0]
        message = {"role": role, "content": odd_text(rng)}
        if role == "assistant" and rng.random() < 0.25:
            function = {"name": "f", "arguments": {"a": odd_text(rng)}}
            message["tool_calls"] = [{"type": "function", "function": function}] * rng.randint(1, 2)
        if role == "assistant" and rng.random() < 0.2:
            message["weight"] = rng.choice([0, 0, 0, 1, 0.5])
        if rng.random() < 0.02:
            message[rng.choice(["loss", "function_call", "name", "mask"])] = rng.choice([False, "x"])
        messages.append(message)
    return {"messages": messages} | ({"tools": [TOOL | {"note": odd_text(rng)}]} if rng.random() < 0.1 else {})


def by_hand(row):
    """What the template "brief" must give, with ⟨special tokens⟩ and [[trained parts]]; or "error" or "skipped"."""
    row = copy.deepcopy(row)
    for message in row["messages"]:
        message["role"] = {"human": "user", "function": "tool"}.get(message["role"], message["role"])
        if "loss" in message:
            weight = message.pop("loss")
            if message.setdefault("weight", weight) != weight:
                return "error"
        known = set(message) <= {"role", "content", "weight", *KEYS[message["role"]]}
        if not known or message.get("weight", 1) not in (0, 1):
            return "error"
    answers = [message for message in row["messages"] if message["role"] == "assistant"]
    if not any(message["content"].strip() or "tool_calls" in message for message in answers):
        return "skipped"
    text = (
        f"⟨<|im_start|>⟩tools\n{json.dumps(row['tools'], ensure_ascii=False)}⟨<|im_end|>⟩\n" if "tools" in row else ""
    )
    fitting = "skipped"
    for i, message in enumerate(row["messages"]):
        words = message["content"]
        if message["role"] == "assistant":
            words = re.sub(r"<\|im_end\|>\s*\Z", "", words)  # an answer may end in its stop token
        for call in message.get("tool_calls", []):
            words += "f" + json.dumps(call["function"]["arguments"], ensure_ascii=False)
        trained = message["role"] == "assistant" and message.get("weight", 1) and i > 0
        text += f"⟨<|im_start|>⟩{message['role']}\n" + ("[[{}]]" if trained else "{}").format(words + "⟨<|im_end|>⟩")
        if trained and len(re.sub(r"⟨.*?⟩", "#", re.sub(r"\[\[|]]", "", text)).encode()) <= LIMIT:  # a token a byte
            fitting = text
        text += "\n"
    return fitting


def without_merges(folder):
    """A tokenizer in which a token is a byte or a marker, so that lengths can be counted by hand."""
    settings = json.loads((folder / "tokenizer.json").read_text())
    settings["model"]["merges"] = []
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return folder


def test_odd_chats_are_trained_on_the_right_tokens_or_refused(tmp_path):
    rng, model = random.Random(0), without_merges(stand_in("brief", tmp_path / "model"))
    rows, tokenizer = [odd_chat(rng) for _ in range(1000)], AutoTokenizer.from_pretrained(model)
    data = write_rows(tmp_path / "rows.jsonl", rows)
    read = read_all({"": command("sft", model, data, max_length=LIMIT)}, each_row=True)[""].rows
    for given, row in zip(rows, read, strict=True):
        shown = re.match(r"\w+", row)[0] if isinstance(row, str) else show(tokenizer, row, special="⟨{}⟩")
        assert shown == by_hand(given), (given, row)
    kinds = [row[:5] if isinstance(row, str) else row["truncated"] for row in read]
    assert all(kinds.count(kind) > 10 for kind in ("error", "skipp", True, False)), "the seed must reach every outcome"


def plain_chat(rng, words):
    """Turns in their usual order, some with a call and its result. Each text says who wrote it, around odd words."""

    def text(role):
        return f"{role}{rng.randrange(10**6)} {''.join(rng.choices(words, k=3))} end"

    messages = [{"role": "system", "content": text("other")}] * (rng.random() < 0.3)
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text("other")})
        if rng.random() < 0.3:
            call = {"type": "function", "id": "abcdefghi", "function": {"name": "f", "arguments": {"a": text("ours")}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": text("other")})
        messages.append({"role": "assistant", "content": text("ours")})
    return {"messages": messages}


TEMPLATES = ["qwen3", "qwen3_6", "llama3_1", "gemma3", "gemma4", "gptoss", "glm4moe", "mistral", "phi4", "cohere2"]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """For each template, chats that quote its markers, and then the same chats with each marker made harmless."""
    folder, commands, chats = tmp_path_factory.mktemp("real"), {}, {}
    for name in TEMPLATES:
        tokenizer, rng = AutoTokenizer.from_pretrained(stand_in(name, folder / name)), random.Random(name)
        rows = [plain_chat(rng, [*tokenizer.get_added_vocab(), "\n", "a"]) for _ in range(15)]
        harmless = json.loads(re.sub(r"[<\[](?=[|/\w])", r"\g<0>§", json.dumps(rows)))
        commands[name] = command("sft", folder / name, write_rows(folder / f"{name}.jsonl", rows + harmless))
        chats[name] = tokenizer, rows
    return {name: (*chats[name], result.rows) for name, result in read_all(commands, each_row=True).items()}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_real_templates_markers_in_a_text_are_text_like_any_other(name, real):
    tokenizer, rows, read = real[name]
    assert sum(isinstance(row, dict) for row in read) >= 10
    for given, row, harmless in zip(rows, read, read[len(rows) :], strict=False):
        if isinstance(row, str):
            assert "the chat template" in row
            continue
        text = show(tokenizer, row, special="⟨{}⟩")
        assert text == show(tokenizer, harmless, special="⟨{}⟩").replace("§", "")
        authors = re.findall(r"(?:ours|other)\d+", json.dumps(given))
        trained = "".join(re.findall(r"(?s)\[\[.*?⟩]]", text))
        assert all(author in text and (author in trained) == author.startswith("ours") for author in authors), text
