"""Every chat template that TRL ships: a chat is trained on its assistant's turns, or refused."""

import re

import pytest
from reading import assistant, chat, command, read_all, show, spans, system, user
from stand_ins import CALL, RESULT, TEMPLATES, TOOL, stand_in
from tiny import write_rows
from transformers import AutoTokenizer, GenerationConfig

TAKE_ONLY_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
THOUGHT = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Pondering it")
FIRST = [user("Query one"), assistant("Reply one", **THOUGHT), user("Query two")]
# The messages, and what each trained turn must hold.
CHATS = {
    "one turn": (chat("Query one", "Reply one"), [["Reply one"]]),
    "two turns": (chat("Query one", "Reply one", "Query two", "Reply two"), [["Reply one"], ["Reply two"]]),
    "system": ([system("Rules here"), *chat("Query one", "Reply one")], [["Reply one"]]),
    "reasoning": ([*FIRST, assistant("Reply two", **THOUGHT)], [["Reply one"], ["Pondering it", "Reply two"]]),
    "think tags": (chat("Query one", "<think>Pondering it</think>Reply one"), [["Pondering it", "Reply one"]]),
    "tool": (
        [user("Query one"), assistant("", tool_calls=[CALL]), RESULT, assistant("Reply two")],
        [["tides", "Brest"], ["Reply two"]],
    ),
    "first of weight 0": (
        [user("Query one"), assistant("Reply one", weight=0), *chat("Query two", "Reply two")],
        [["Reply two"]],
    ),
    "last of weight 0": (
        [*chat("Query one", "Reply one", "Query two"), assistant("Reply two", weight=0)],
        [["Reply one"]],
    ),
}
MAY_LACK = {"reasoning": "reasoning", "think tags": "reasoning", "tool": "", "system": "ystem|roles"}
FAMILIES = ["qwen3", "llama3_1_v2", "gemma4_v10", "gptoss", "glm4moe", "mistral", "deepseek_r1_distill", "olmo3_think"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("templates")


@pytest.fixture(scope="module")
def read(folder):
    """By script and template, each kind of chat's row. Each chat is the chosen side of a pair too."""
    rows = []
    for kind, (messages, _) in CHATS.items():
        start = 1 + (kind == "system")
        pair = {"prompt": messages[:start], "chosen": messages[start:], "rejected": [assistant("Other")]}
        rows.append(pair | {"messages": messages, "tools": [TOOL] if kind == "tool" else None})
    data = write_rows(folder / "rows.jsonl", rows)
    commands = {("sft", name): command("sft", stand_in(name, folder / name), data) for name in TEMPLATES}
    commands |= {("dpo", name): command("dpo", folder / name, data) for name in FAMILIES}
    return {key: dict(zip(CHATS, each.rows, strict=True)) for key, each in read_all(commands, each_row=True).items()}


def ids_and_turns(row):
    return sum((ids for _, ids in spans(row)), []), [ids for trained, ids in spans(row) if trained]


def test_which_chats_the_templates_take(read):
    taken = {kind: sum(isinstance(read["sft", name][kind], dict) for name in TEMPLATES) for kind in CHATS}
    assert len(TEMPLATES) == 108
    assert list(taken.values()) == [104, 104, 102, 49, 98, 72, 104, 104]


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_are_trained(name, read, folder):
    tokenizer, rows = AutoTokenizer.from_pretrained(folder / name), read["sft", name]
    stops = set(GenerationConfig.from_pretrained(folder / name).eos_token_id)
    for kind, (messages, expected) in CHATS.items():
        if isinstance(row := rows[kind], str):
            assert "the chat template" in row and "--chat_template_path" in row, row
            assert name in TAKE_ONLY_PARTS or kind in MAY_LACK and re.search(MAY_LACK[kind], row), (kind, row)
            continue
        ids, turns = ids_and_turns(row)
        text, stops = tokenizer.decode(ids), stops | {ids_and_turns(rows["one turn"])[0][-1]}
        if kind == "last of weight 0":
            assert row | {"number": 1} == rows["one turn"]
            continue
        assert all(message["content"] in text for message in messages if message["role"] != "assistant"), kind
        assert ("Sea level" in text) == (kind == "tool") and len(turns) == len(expected), (kind, text)
        for turn, words in zip(turns, expected, strict=True):
            said = tokenizer.decode(turn)
            assert all(word in said for word in words) and not re.search("Query|Rules|Result|Sea level", said), kind
            assert not set(turn[:-1]) & stops and turn[-1] in tokenizer.added_tokens_decoder, (kind, said)
            assert turn[-1] in stops or name == "gptoss" and turn is not turns[-1], (kind, said)

        # The text is the template's own, and the last turn starts no later than generation would.
        if kind in ("one turn", "two turns"):
            whole = tokenizer.apply_chat_template(messages, tokenize=False)
            opening = tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
            assert whole.startswith(text) or text == whole + "<|user|>"
            context = tokenizer.decode(ids[: -len(turns[-1])])
            assert context == opening if whole.startswith(opening) else opening.startswith(context), kind
            assert re.fullmatch(r"(</?think>|<\|channel>thought|<channel\|>|\s)*", opening[len(context) :]), kind
        if kind == "first of weight 0":  # a weight changes the mask, and no id
            assert ids == ids_and_turns(rows["two turns"])[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_dpo_scores_the_tokens_that_sft_trains(name, read):
    for kind in CHATS:
        example, pair = read["sft", name][kind], read["dpo", name][kind]
        assert pair == example if isinstance(example, str) else spans(pair) == spans(example), kind


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("gptoss", "reasoning", ["<|channel|>final<|message|>Reply one<|end|>", "…Reply two<|return|>"]),
        ("qwen3_6", "two turns", ["Reply one<|im_end|>", "\n</think>\n\nReply two<|im_end|>"]),
        ("gemma4_v10", "two turns", ["Reply one<turn|>", "Reply two<turn|>"]),
        ("deepseek_r1_distill", "one turn", ["Reply one<｜end▁of▁sentence｜>"]),
        ("olmo3_think", "two turns", ["Reply one<|im_end|>", "Reply two<|endoftext|>"]),
        ("llama3_1_v2", "two turns", ["Reply one<|eot_id|>", "Reply two<|eot_id|>"]),
        ("cohere2", "one turn", ["Reply one<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("inkling", "one turn", ["<|content_text|>Reply one<|end_message|><|content_model_end_sampling|>"]),
        ("glm4moe", "one turn", ["\n<think></think>\nReply one<|user|>"]),
        ("glm5_1", "two turns", ["</think>Reply one<|user|>", "</think>Reply two<|user|>"]),
        ("qwen2_5", "tool", ["<tool_call>\n§\n</tool_call><|im_end|>", "Reply two<|im_end|>"]),
    ],
)
def test_worked_turns(name, kind, expected, read, folder):
    analysis = "<|channel|>analysis<|message|>Pondering it<|end|><|start|>assistant<|channel|>final<|message|>"
    call = '{"name": "tides", "arguments": {"port": "Brest"}}'
    text = show(AutoTokenizer.from_pretrained(folder / name), read["sft", name][kind])
    assert re.findall(r"(?s)\[\[(.*?)]]", text) == [each.replace("…", analysis).replace("§", call) for each in expected]
