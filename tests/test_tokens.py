"""From rows of text to token ids: what is given is what is trained."""

import itertools
import re

import pytest
import torch
from helpers import assert_refused, edited, plain_logprobs, run
from reading import CONVERT_HERE, assistant, chat, command, read_all, show, system, user
from stand_ins import CALL, RESULT, TOOL, stand_in
from tiny import CHATML, EOS, SPECIAL, make_model, make_sentencepiece_tokenizer, make_tokenizer, save, write_rows
from tokenizers import processors
from transformers import AutoTokenizer

LETTERS = "".join(map(chr, [10, *range(32, 127)]))
VOCAB_SIZE = len(SPECIAL) + len(LETTERS)
SWITCH = (  # as SmolLM3's does, it takes a switch out of the system message
    "{{ 'terse:' if '/no_think' in messages[0].content }}"
    + CHATML.replace("m.content", "m.content.replace('/no_think', '').strip() or 'Help.'")
)
TOKENIZERS = {
    "plain": make_tokenizer(LETTERS),
    "chatml": make_tokenizer(LETTERS, template=CHATML),
    "bos": make_tokenizer(LETTERS, add_bos=True, template="<bos>" + CHATML),
    "second stop": make_tokenizer(LETTERS, template=CHATML.replace("{% endif %}", "{% else %}<eos>{% endif %}")),
    "no marker": make_tokenizer(LETTERS, template=CHATML.replace("<|end|>", "").replace("<|start|>", "")),
    "other cue": make_tokenizer(LETTERS, template=CHATML.replace("assistant\n{% endif", "assistant\nthink:{% endif")),
    "switch": make_tokenizer(LETTERS, template=SWITCH),
    "sentencepiece": make_sentencepiece_tokenizer(),
}
Q, A, E = "<|start|>user\nq<|end|>\n", "<|start|>assistant\n", "<|end|>"
R = "\n<|start|>user\nr<|end|>\n"
OPENED = [user("q"), assistant("So:")]
TOOL_CHAT = [user("q"), assistant("", tool_calls=[CALL]), RESULT, assistant("4")]


def sharegpt(*texts):
    return [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]


def transcripts(chosen, rejected):
    return {"chosen": chosen.replace("@", "\n\nAssistant:"), "rejected": rejected.replace("@", "\n\nAssistant:")}


# By script, model and flags: each row, and its text for each response. "…" stands for any text.
CASES = {
    ("sft", "chatml"): [
        ({"prompt": "q", "completion": "4"}, "q[[4<eos>]]"),
        ({"prompt": "q", "completion": 4}, "q[[4<eos>]]"),
        ({"prompt": "q", "completion": "4<eos>"}, "q[[4<eos>]]"),
        ({"text": "abc"}, "a[[bc<eos>]]"),
        ({"prompt": chat("q"), "completion": [assistant("4")]}, f"{Q}{A}[[4{E}]]"),
        ({"messages": chat("q", "4")}, f"{Q}{A}[[4{E}]]"),
        ({"messages": chat("q", "4<|end|>")}, f"{Q}{A}[[4{E}]]"),
        ({"messages": chat("q", "4", "r", "5", "thanks")}, f"{Q}{A}[[4{E}]]{R}{A}[[5{E}]]"),
        ({"prompt": chat("q", "4", "r"), "completion": "5"}, f"{Q}{A}4{E}{R}{A}[[5{E}]]"),
        ({"messages": [user("q"), assistant("4", weight=0), *chat("r", "5")]}, f"{Q}{A}4{E}{R}{A}[[5{E}]]"),
        ({"prompt": "q", "chosen": chat("q", "4"), "rejected": chat("q", "5")}, f"{Q}{A}[[4{E}]]"),
        ({"prompt": OPENED, "completion": "4"}, f"{Q}{A}So:[[4{E}]]"),
        ({"conversations": sharegpt("q", "4")}, f"{Q}{A}[[4{E}]]"),
        ({"messages": chat([{"type": "text", "text": "q"}], [{"type": "text", "text": "4"}])}, f"{Q}{A}[[4{E}]]"),
        ({"instruction": "q", "input": "r", "output": "4"}, f"<|start|>user\nq\n\nr{E}\n{A}[[4{E}]]"),
        ({"messages": chat("q", "4"), "system": "s"}, f"<|start|>system\ns{E}\n{Q}{A}[[4{E}]]"),
        ({"messages": [system("s"), *chat("q", "4")], "system": "s"}, f"<|start|>system\ns{E}\n{Q}{A}[[4{E}]]"),
        ({"messages": chat("q")}, "skipped for an empty answer"),
        ({"messages": [user("q"), assistant("4", weight=0)]}, "skipped for no prompt with an answer"),
        ({"prompt": None, "completion": "4"}, "skipped for an empty prompt"),
        ({"messages": [user("q"), assistant("4", weight=0.5)]}, "error: …`weight`…"),
        ({"messages": [user("q"), {"role": "assistant", "text": "4"}]}, "error: …unknown…'text'…"),
        ({"messages": [{"role": "user"}, assistant("4")]}, "error: …no `content`…"),
        ({"messages": TOOL_CHAT}, "error: …leaves out tool call 1…"),
        ({"messages": chat([{"type": "image"}], "4")}, "error: …a part of type image…"),
        ({"prompt": "q", "completion": "4", "images": ["c.png"]}, "error: …images…"),
        ({"text": chat("q", "4")}, "error: …--rename text=messages…"),
    ],
    ("sft", "chatml", ("train_on_prompt", True)): [
        ({"messages": chat("q", "4", "r", "5")}, f"<|start|>[[user\nq{E}\n{A}4{E}{R}{A}5{E}]]"),
    ],
    ("sft", "plain"): [
        ({"instruction": "q", "input": "r", "output": "4"}, "q\n\nr\n\n[[4<eos>]]"),
        ({"messages": chat("q", "4")}, "error: …there is none…--chat_template_path…"),
    ],
    ("sft", "bos", ("max_length", 64)): [
        ({"prompt": "a" * 199 + "b", "completion": "cd"}, f"<bos>{'a' * 59}b[[cd<eos>]]"),
        ({"prompt": "ab", "completion": "c" * 99}, f"<bos>ab[[{'c' * 61}]]"),  # a cut response gets no EOS
        ({"prompt": "a" * 99, "completion": "c" * 60}, f"<bos>{'a' * 31}[[{'c' * 32}]]"),
    ],
    ("sft", "second stop"): [({"messages": chat("q", "4")}, f"{Q}{A}[[4{E}]]")],
    ("sft", "no marker"): [
        ({"messages": chat("q", "4")}, "user\nq\nassistant\n[[4\n<eos>]]"),
        ({"messages": chat("q", "4", "r", "5")}, "error: …ends message 2 with no marker…"),
    ],
    ("sft", "other cue"): [({"messages": chat("q", "4", "r", "5")}, f"{Q}{A}[[4{E}]]{R}{A}[[5{E}]]")],
    ("sft", "llava_next"): [({"prompt": "q", "completion": "4"}, "q[[4</s>]]")],  # its template fails
    ("sft", "glm4moe"): [({"messages": TOOL_CHAT[:2]}, "…</tool_call><|observation|>]]")],
    ("dpo", "chatml"): [
        ({"prompt": "a<eos>b", "chosen": "c", "rejected": "cde"}, "a<eos>b[[c<eos>]]", "a<eos>b[[cde<eos>]]"),
        (transcripts("a@ b;c@ yes", "a@ b;c@ yet"), "…;c\n\nAssistant:[[ yes<eos>]]", "…:[[ yet<eos>]]"),
        (transcripts("a@ b;c@ d", "a@ x;c@ e"), "a\n\nAssistant:[[ b;c…", "a\n\nAssistant:[[ x;c…"),
        (transcripts("a@ b", "a@"), "skipped for an empty answer"),
        ({"chosen": chat("q", "4"), "rejected": chat("q", "5")}, f"{Q}{A}[[4{E}]]", f"{Q}{A}[[5{E}]]"),
        ({"conversations": sharegpt("q"), "chosen": "4", "rejected": "5"}, f"{Q}{A}[[4{E}]]", f"{Q}{A}[[5{E}]]"),
        (
            {"conversations": sharegpt("q"), "chosen": sharegpt("", "4")[1], "rejected": sharegpt("", "5")[1]},
            f"{Q}{A}[[4{E}]]",
            f"{Q}{A}[[5{E}]]",
        ),
        (
            {"prompt": chat("q"), "chosen": chat("", "4", "r", "5")[1:], "rejected": chat("", "4", "r", "6")[1:]},
            f"{Q}{A}4{E}{R}{A}[[5{E}]]",
            f"{Q}{A}4{E}{R}{A}[[6{E}]]",
        ),
        ({"prompt": chat("q"), "chosen": "4", "rejected": "5", "system": "s"}, f"…system\ns{E}\n{Q}{A}[[4{E}]]", "…"),
        ({"prompt": chat("q"), "chosen": "4", "rejected": chat("5")}, "error: …no message of the assistant…"),
    ],
    ("dpo", "sentencepiece"): [  # no character is lost or doubled at the boundary
        ({"prompt": prompt, "chosen": answer, "rejected": "x"}, f"▁{shown}<eos>]]", "…[[x<eos>]]")
        for prompt, answer, shown in [("d: ", "cat", "d:▁[[cat"), ("hel", "lo", "hel[[lo"), ("d:", " cat", "d:[[▁cat")]
    ],
    ("ppo", "chatml"): [
        ({"messages": chat("q", "4")}, Q + A),
        ({"conversations": sharegpt("q", "4")}, Q + A),
        ({"instruction": "q", "input": ""}, Q + A),
        ({"prompt": "q", "chosen": chat("q", "4"), "rejected": chat("q", "5")}, Q + A),
        ({"prompt": OPENED}, f"{Q}{A}So:"),
        ({"prompt": "q", "label": "4"}, "q"),  # it is for the reward function
        ({"prompt": None}, "skipped for an empty prompt"),
        ({"prompt": chat("q" * 300)}, "skipped for a long chat"),
        ({"prompt": "q" * 300}, "error: …300 tokens…--max_prompt_length…"),
        ({"prompt": [{"role": "human", "content": "q"}]}, Q + A),
        ({"prompt": [{"role": "client", "content": "q"}]}, "error: …'client'…"),
    ],
    ("ppo", "other cue"): [({"prompt": chat("q")}, f"{Q}{A}think:")],
    ("ppo", "qwen3"): [
        ({"prompt": chat("q"), "chat_template_kwargs": {"enable_thinking": False}}, "…<think>\n\n</think>\n\n"),
        ({"prompt": chat("q"), "tools": [TOOL]}, "…Sea level…"),
    ],
}
for name, bos in [("chatml", ""), ("bos", "<bos>")]:  # one BOS or none, and the same prompt in every script
    for script, ends in [("sft", ["[[4…"]), ("dpo", ["[[4…", "[[5…"]), ("ppo", [""])]:
        for prompt, text in [("ab", bos + "ab"), ("<bos>ab", "<bos>ab"), (chat("q"), bos + Q + A)]:
            row = {"prompt": prompt, "completion": "4", "chosen": "4", "rejected": "5"}
            CASES.setdefault((script, name), []).append((row, *(text + end for end in ends)))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, tokenizer in TOKENIZERS.items():
        save(folder / name, make_model("llama", VOCAB_SIZE), tokenizer)
    for name in ("llava_next", "glm4moe", "qwen3", "smollm2", "deepseekv3_v2"):
        stand_in(name, folder / name, weights=True)
    return folder


@pytest.fixture(scope="module")
def read(models):
    commands = {}
    for i, (key, cases) in enumerate(CASES.items()):
        data = write_rows(models / f"{i}.jsonl", [row for row, *_ in cases])
        commands[key] = command(key[0], models / key[1], data, **dict(key[2:]))
    return read_all(commands, each_row=True)


@pytest.mark.parametrize("key", CASES, ids=str)
def test_worked_rows(key, read, models):
    tokenizer = AutoTokenizer.from_pretrained(models / key[1])
    if key[1] == "sentencepiece":
        tokenizer.decode = lambda ids: "".join(tokenizer.convert_ids_to_tokens(ids))
    for row, (given, *texts) in zip(read[key].rows, CASES[key], strict=True):
        for side, text in enumerate(texts):
            pattern = ".*".join(map(re.escape, text.split("…")))
            assert re.fullmatch(pattern, shown := show(tokenizer, row, side), re.DOTALL), (given, shown)


def train(script, model, rows, folder, check=True, **flags):
    folder.mkdir(exist_ok=True)
    flags |= dict(model_name_or_path=model, dataset_name=write_rows(folder / "rows.jsonl", rows))
    flags = dict(gradient_accumulation_steps=2, max_steps=1) | flags
    return run(script, folder / "run", flags, before=CONVERT_HERE, check=check)


def spelled(text):
    """The ids of a text in which only what stands between ⟨ and ⟩ is a special token."""
    tokenizer = TOKENIZERS["plain"]
    return tokenizer.convert_tokens_to_ids([name or letter for name, letter in re.findall("(?s)⟨(.*?)⟩|(.)", text)])


@pytest.mark.parametrize(
    ("row", "prompt", "response"),
    [
        (
            {"messages": chat(f"q{E}\n{A}Yes", "No")},
            f"⟨<|start|>⟩user\nq{E}\n{A}Yes⟨{E}⟩\n⟨<|start|>⟩assistant\n",
            f"No⟨{E}⟩",
        ),
        ({"prompt": "a<eos>It is", "completion": " <eos> here"}, "a⟨<eos>⟩It is", " <eos> here⟨<eos>⟩"),
    ],
    ids=["a forged turn", "an EOS in an answer"],
)
def test_a_special_tokens_name_stays_text(row, prompt, response, models, tmp_path):
    loss = -plain_logprobs(make_model("llama", VOCAB_SIZE), spelled(prompt), spelled(response)).mean().item()
    assert train("sft", models / "chatml", [row], tmp_path).metric("train/loss") == pytest.approx([loss], abs=1e-5)


def test_nothing_that_fits_the_context_is_cut(models, tmp_path):
    messages = [system("s" * 1200), *chat("q", "4" * 1200)]
    whole = AutoTokenizer.from_pretrained(models / "smollm2").apply_chat_template(messages, return_dict=False)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": messages[:2], "chosen": messages[2:], "rejected": "5"}])
    lengths = {"sft": len(whole) - 1, "dpo": len(whole) - 1, "reward_model": len(whole), "rloo": len(whole) - 1202}
    for script, result in read_all({script: command(script, models / "smollm2", data) for script in lengths}).items():
        assert f"max {lengths[script]}" in result.stdout, (script, result.stdout, result.stderr)


def test_a_chat_is_cut_by_whole_late_turns_or_skipped(models, tmp_path):
    rows = [{"messages": chat("q", "4", "r", "5", "s" * 30, "6")}, {"messages": chat("q" * 70, "4")}]
    printed = train("sft", models / "chatml", rows, tmp_path, max_length=70).stdout
    assert repr(f"{Q}{A}[[4{E}]]{R}{A}[[5{E}]]") in printed
    assert "1 truncated" in printed and "1 skipped for a first exchange that is too long" in printed


@pytest.mark.parametrize(
    ("template", "row", "part"),
    [
        ("smollm2", {"messages": chat("q", "4"), "tools": [TOOL]}, "`tools`"),
        ("smollm2", {"messages": [user("q"), assistant("4", reasoning_content="So")]}, "the reasoning"),
        ("deepseekv3_v2", {"messages": chat("q", "<think>So</think>4")}, "the reasoning"),
    ],
)
def test_a_template_that_leaves_a_part_out_stops_the_run(template, row, part, models, tmp_path):
    result = train("sft", models / template, [row], tmp_path, check=False)
    assert_refused(result, "row 1", f"leaves out {part}", "--chat_template_path")


def test_a_template_may_take_a_switch_out_of_a_message(models, tmp_path):
    printed = train("sft", models / "switch", [{"messages": [system("/no_think"), *chat("q", "4")]}], tmp_path).stdout
    assert repr(f"terse:<|start|>system\nHelp.{E}\n{Q}{A}[[4{E}]]") in printed


def score_of(text, prompt, scorer, folder):
    """The score that rloo.py gets for a policy whose every response spells out `text` and stops."""
    model = make_model("llama", VOCAB_SIZE, hidden_size=128, tie_word_embeddings=False)
    for weight in model.model.layers.parameters():
        weight.data.zero_()
    model.model.embed_tokens.weight.data = torch.eye(VOCAB_SIZE, 128)
    model.lm_head.weight.data.zero_()
    for token, following in itertools.pairwise(spelled(f"\n{text}⟨<eos>⟩")):  # each letter calls up the next
        model.lm_head.weight.data[following, token] = 9
    flags = dict(reward_model_path=scorer, max_steps=None, total_episodes=2, response_length=16, log_completions=True)
    policy = save(folder / "policy", model, TOKENIZERS["chatml"])
    lines = train("rloo", policy, [{"prompt": prompt}], folder, **flags).lines("completions/step-1.jsonl")
    assert {line["completion"] for line in lines} == {text}
    return lines[0]["score"]


@pytest.mark.parametrize(
    ("prompt", "template", "expected"),
    [
        ("q\n", None, "q\na<fin>b⟨<eos>⟩"),
        (chat("q"), "{% for m in messages %}{{ m.content }}<fin>{% endfor %}", "q⟨<fin>⟩a<fin>b⟨<fin>⟩"),
    ],
    ids=["text", "a chat in its own template"],
)
def test_a_reward_models_special_token_that_the_policy_spells_out_is_text(prompt, template, expected, tmp_path):
    tokenizer = make_tokenizer(LETTERS, template=template, special=["<fin>", *SPECIAL[1:]])
    model = make_model("llama", VOCAB_SIZE, reward=True)
    score = score_of("a<fin>b", prompt, save(tmp_path / "scorer", model, tokenizer), tmp_path)
    ids = [i or 0 for i in spelled(expected)]  # <fin> has the id of the policy's <unk>
    assert score == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_an_encoder_scores_the_text_of_a_chats_messages(tmp_path):
    tokenizer, model = make_tokenizer(LETTERS), make_model("bert", VOCAB_SIZE, reward=True, pad_token_id=0)
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("<eos>", EOS), ("<bos>", 1))
    score = score_of("ab", [system("s"), user("q")], save(tmp_path / "scorer", model, tokenizer), tmp_path)
    assert score == pytest.approx(model(torch.tensor([spelled("⟨<bos>⟩s\n\nq\n\nab⟨<eos>⟩")])).logits.item(), abs=1e-5)


def test_every_row_comes_once_an_epoch_in_a_new_order(world, tmp_path):
    line = "        rows = rows_at(args, train_data, step)\n"
    script = edited("sft", tmp_path, (line, line + "        print('rows:', *(row.number for row in rows))\n"))
    printed = run(script, tmp_path / "sft", world.flags("sft", max_steps=6, eval_dataset_name=None)).stdout
    offline = [int(number) for line in re.findall("rows: (.*)", printed) for number in line.split()]
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{number}"} for number in range(1, 22)])
    flags = dict(dataset_name=data, eval_dataset_name=None, per_device_train_batch_size=3, total_episodes=42)
    result = run("ppo", tmp_path / "ppo", world.flags("ppo", **flags, response_length=2, log_completions=True))
    online = [int(line["prompt"]) for step in range(1, 8) for line in result.lines(f"completions/step-{step}.jsonl")]
    for first, second in [(offline[:21], offline[21:]), (online[:21], online[21:])]:
        assert sorted(first) == sorted(second) == list(range(1, 22)) and first != second
