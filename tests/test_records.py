"""What is given is what is trained: other people's layouts, tools, and what start-up says of the rest."""

import functools
import itertools
import json
import re

import pytest
import torch
from helpers import assert_refused, assert_same_run, plain_logprobs, run
from reading import CONVERT_HERE
from stand_ins import CALL, FOLDER, TOOL, stand_in
from tiny import CHATML, END, EOS, make_model, make_tokenizer, save, write_rows
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text} | more


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [user("Hi"), assistant("Yes")]
PAIR = {"prompt": [user("Hi")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]}
TOOL_CHAT = [user("Tide?"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "1405"}, assistant("Soon")]
CALL_AS_TEXT = {"function": {"name": "tides", "arguments": '{"port":"Brest"}'}}
SHARED_START = [assistant("When?"), user("May.")]
LAYOUTS = {  # each row as it is given, and as converted by hand
    "sft": [
        ({"conversations": sharegpt(("human", "Hi"), ("gpt", "Yes"))}, {"messages": CHAT}),
        ({"messages": [user("Tide?"), {"role": "assistant", "tool_calls": [CALL]}]}, {"messages": TOOL_CHAT[:2]}),
        ({"messages": [user("Tide?"), assistant(None, tool_calls=[CALL_AS_TEXT])]}, {"messages": TOOL_CHAT[:2]}),
        ({"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]}, {"messages": CHAT}),
        (
            {"instruction": "Add", "input": "3 and 9", "output": "12"},
            {"messages": [user("Add\n\n3 and 9"), assistant("12")]},
        ),
        ({"messages": CHAT, "system": "Be brief."}, {"messages": [SYSTEM, *CHAT]}),
        ({"messages": [*CHAT, user("Thanks")]}, {"messages": CHAT}),
    ],
    "dpo": [
        ({"conversations": sharegpt(("human", "Hi")), "chosen": "Yes", "rejected": "No"}, PAIR),
        (
            {"conversations": sharegpt(("human", "Hi"))}
            | {"chosen": {"from": "gpt", "value": "Yes"}, "rejected": {"from": "gpt", "value": "No"}},
            PAIR,
        ),
        (PAIR | {"system": "Be brief."}, PAIR | {"prompt": [SYSTEM, user("Hi")]}),
        (
            PAIR | {side: SHARED_START + PAIR[side] for side in ("chosen", "rejected")},
            PAIR | {"prompt": [user("Hi"), *SHARED_START]},
        ),
    ],
    "rloo": [
        ({"conversations": sharegpt(("human", "Hi"), ("gpt", "Yes"))}, {"prompt": [user("Hi")]}),
        ({"instruction": "Add", "input": ""}, {"prompt": [user("Add")]}),
        ({"prompt": [user("Hi")], "system": "Be brief."}, {"prompt": [SYSTEM, user("Hi")]}),
    ],
}
PRINT_IDS = """
import torch
def show(module, inputs):
    if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
        print("READ", inputs[0][0].tolist())
torch.nn.modules.module.register_module_forward_pre_hook(show)
"""


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    @functools.cache
    def folder(template):
        path = tmp_path_factory.mktemp("model")
        return stand_in(template, path, weights=True) if template else save(path)

    return folder


@pytest.fixture
def train(model_with, world, tmp_path):
    """One update on all these rows, one a micro-batch. `result.read` has the texts that went through the model."""
    counter = itertools.count()

    def update(script, *records, template="qwen2_5", check=True, **changes):
        name = tmp_path / str(next(counter))
        flags = dict(
            model_name_or_path=model_with(template), dataset_name=write_rows(name.with_suffix(".jsonl"), records)
        )
        flags |= dict(per_device_train_batch_size=1, gradient_accumulation_steps=len(records), learning_rate=1e-3)
        if script == "rloo":
            flags |= dict(per_device_train_batch_size=2, total_episodes=1, response_length=1, no_share_prompts=True)
            flags |= dict(reward_fn=f"{tmp_path}/zero.py:f")
            (tmp_path / "zero.py").write_text("def f(prompts, **_): return [0] * len(prompts)")
        result = run(script, name, flags | changes, before=PRINT_IDS + CONVERT_HERE, check=check)
        rows = [json.loads(ids) for ids in re.findall(r"READ (.*)", result.stdout)]
        decode = AutoTokenizer.from_pretrained(model_with(template)).decode
        result.read = sorted(decode(ids[:-1] if script == "rloo" else ids) for ids in rows)  # without the sampled token
        return result

    return update


def shows(result, text):
    """Whether start-up printed this, with its [[trained part]]."""
    return repr(text)[1:-1] in result.stdout


@pytest.mark.parametrize("script", LAYOUTS)
def test_other_layouts_train_as_if_converted_by_hand(script, train):
    ours, theirs = (train(script, *records) for records in zip(*LAYOUTS[script], strict=True))
    assert ours.read == theirs.read and len(ours.read) == len(LAYOUTS[script])
    assert_same_run(ours, theirs, tolerance=0)


def test_sharegpts_tool_calls_train_as_if_converted_by_hand(train):
    turns = (
        ("human", "Tide?"),
        ("function_call", json.dumps(CALL["function"])),
        ("observation", "1405"),
        ("gpt", "Soon"),
    )
    converted = train("sft", {"conversations": sharegpt(*turns), "tools": json.dumps([TOOL["function"]])})
    assert_same_run(converted, train("sft", {"messages": TOOL_CHAT, "tools": [TOOL]}), tolerance=0)


def test_alpaca_without_a_template_is_text(train):
    result = train("sft", {"instruction": "add", "input": "3", "output": "4"}, template=None)
    assert shows(result, "add\n\n3\n\n[[4<eos>]]")


def test_tools_and_calls_reach_the_model(train):
    call = '[[<tool_call>\n{"name": "tides", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>]]'
    result = train("sft", {"messages": TOOL_CHAT[:2], "tools": [TOOL]})
    assert "Sea level" in result.read[0] and shows(result, call)
    assert shows(train("dpo", PAIR | {"chosen": TOOL_CHAT[1:2]}), call)
    assert shows(train("sft", {"messages": TOOL_CHAT[:2]}, template="glm4moe"), "</tool_call><|observation|>]]")


def test_a_prompt_takes_tools_template_arguments_and_a_prefill(train):
    opened = [user("A"), assistant("Step one:")]
    rows = [{"prompt": opened}, {"prompt": [user("B")], "chat_template_kwargs": {"enable_thinking": False}}]
    rows += [{"prompt": [user("C")], "tools": json.dumps([TOOL])}]
    with_tools, prefilled, unthinking = train("rloo", *rows, template="qwen3").read
    assert "Sea level" in with_tools and prefilled.endswith("Step one:")
    assert unthinking == "<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    offline = train("sft", {"prompt": opened, "completion": "add"}, template="qwen3")
    assert shows(offline, f"{prefilled}[[add<|im_end|>]]")


def test_a_turn_of_weight_0_is_context_and_a_quoted_marker_ends_no_turn(train):
    chat = [user("a"), assistant("It is <|im_end|> here"), user("b"), assistant("Two", weight=0), user("c")]
    result = train("sft", {"messages": [*chat, assistant("Three")]})
    assert re.findall(r"\[\[(.*?)\]\]", result.stdout)[1:] == ["It is <|im_end|> here<|im_end|>", "Three<|im_end|>"]
    assert "Two" in result.read[0]


def test_a_long_answer_leaves_a_usable_prompt(train):
    result = train("sft", {"prompt": "x" * 50 + "planets", "completion": "w" * 38}, template=None, max_length=40)
    assert result.read == ["x" * 13 + "planets" + "w" * 20]


def test_plain_text_ignores_a_template_that_fails(train):
    assert shows(train("sft", {"prompt": "a", "completion": "b"}, template="llava_next"), "a[[b</s>]]")


def test_what_does_not_reach_the_model_is_counted_or_named(train):
    result = train("dpo", PAIR, PAIR | {"margin": 1, "id": 0}, *[{"prompt": None, "chosen": "a", "rejected": "b"}] * 3)
    assert all(words in result.stdout for words in ("2 whole", "3 skipped for an empty prompt", "['id', 'margin']"))


@pytest.mark.parametrize(
    ("script", "template", "record", "words"),
    [
        ("sft", "deepseekv3_v2", {"messages": [user("a"), assistant("<think>So</think>4")]}, ["reasoning"]),
        ("sft", "smollm2", {"messages": CHAT, "tools": [TOOL]}, ["`tools`", "--chat_template_path"]),
        ("sft", "smollm2", {"messages": TOOL_CHAT}, ["tool call 1"]),
        ("sft", "smolvlm", {"messages": CHAT}, ["the text", "--chat_template_path"]),
        ("sft", "smollm2", {"prompt": "a", "completion": "b", "label": False}, ["label"]),
        ("sft", "smollm2", {"prompt": "Add", "input": "3 and 9", "completion": " 12"}, ["input"]),
        ("sft", "smollm2", {"prompt": "cut \ud83d", "completion": "b"}, ["\\ud83d"]),
        ("sft", "smollm2", {"messages": [user("a"), assistant("b", weight=0.5)]}, ["`weight`"]),
        ("sft", "smollm2", {"messages": [user("a"), {"role": "assistant", "text": "b"}]}, ["'text'"]),
        ("dpo", "smollm2", {"title": "a", "chosen": "It is b", "rejected": "It is c"}, ["`prompt`"]),
        ("dpo", "smollm2", PAIR | {"rejected": [user("No")]}, ["`rejected`", "role"]),
        ("rloo", "smollm2", {"prompt": [{"role": "client", "content": "a"}]}, ["'client'"]),
        ("rloo", "smollm2", {"prompt": "Hi", "system": "Be brief."}, ["system"]),
    ],
)
def test_what_would_vanish_stops_the_run(script, template, record, words, train):
    assert_refused(train(script, record, template=template, check=False), "row 1", *words)


def test_dpo_scores_the_assistants_tokens_only_and_shows_them(world, tmp_path):
    tokenizer = make_tokenizer(template=CHATML)
    policy = save(tmp_path / "policy", make_model("llama"), tokenizer)
    pair = {"prompt": [user("q")], "chosen": [assistant("a"), user("r"), assistant("b")], "rejected": "c"}
    flags = world.flags("dpo", model_name_or_path=policy, dataset_name=write_rows(tmp_path / "rows.jsonl", [pair]))
    result = run("dpo", tmp_path / "out", flags | dict(max_steps=1), before=CONVERT_HERE)
    opening, between = (
        "<|start|>user\nq<|end|>\n<|start|>assistant\n",
        "\n<|start|>user\nr<|end|>\n<|start|>assistant\n",
    )
    turns = [(opening, "a<|end|>"), (opening + "a<|end|>" + between, "b<|end|>")]
    logp = sum(plain_logprobs(make_model("llama"), *map(tokenizer.encode, turn)).sum().item() for turn in turns)
    assert result.metric("train/logps/chosen") == pytest.approx([logp], abs=1e-4)
    assert result.metric("train/nll_loss") == pytest.approx([-logp / 4], abs=1e-4)
    assert repr(f"{opening}[[a<|end|>]]{between}[[b<|end|>]]") in result.stdout


def test_a_margin_enters_the_reward_models_loss(world, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "chosen": "a", "rejected": "b", "margin": "5"}])
    flags = world.flags("reward_model", dataset_name=data, max_steps=1, center_rewards_coefficient=0)
    result = run("reward_model", tmp_path / "out", flags)
    expected = -torch.nn.functional.logsigmoid(torch.tensor(result.metric("train/margin")) - 5)
    assert result.metric("train/loss") == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_reward_model_reads_chats_through_its_own_template(world, tmp_path):
    theirs = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    policy = save(tmp_path / "policy", make_model("llama"), make_tokenizer(template=CHATML))
    scorer = save(tmp_path / "rm", make_model("llama", reward=True), make_tokenizer(template=theirs))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": [user("q")]}])
    flags = dict(model_name_or_path=policy, reward_model_path=scorer, dataset_name=data, eval_dataset_name=None)
    flags |= dict(reward_fn=None, missing_eos_penalty=0, total_episodes=1, log_completions=True)
    lines = run("rloo", tmp_path / "out", world.flags("rloo", **flags)).lines("completions/step-1.jsonl")
    model = AutoModelForSequenceClassification.from_pretrained(scorer)
    for line in lines:
        ids = make_tokenizer().encode(f"user:q;assistant:{line['completion']};", return_tensors="pt")
        assert line["score"] == pytest.approx(model(ids).logits.item(), abs=1e-5)
    assert len(lines) == 16


def test_a_base_model_takes_a_template_and_an_eos(world, tmp_path):
    (tmp_path / "chat.jinja").write_text(CHATML)
    data = write_rows(
        tmp_path / "rows.jsonl", [{"messages": [user(r["prompt"]), assistant(r["chosen"])]} for r in world.rows]
    )
    base = save(tmp_path / "base", make_model("llama"))
    chat = save(tmp_path / "chat", make_model("llama"), make_tokenizer(template=CHATML))
    flags = world.flags("sft", model_name_or_path=base, dataset_name=data, eval_dataset_name=data)
    assert_refused(run("sft", tmp_path / "none", flags, before=CONVERT_HERE, check=False), "--chat_template_path")
    expected = run("sft", tmp_path / "expected", flags | dict(model_name_or_path=chat))
    for source in (tmp_path / "chat.jinja", chat):
        result = run(
            "sft", tmp_path / f"from-{source.name}", flags | dict(chat_template_path=source, eos_token="<|end|>")
        )
        assert_same_run(result, expected, tolerance=0)
        tokenizer = AutoTokenizer.from_pretrained(result.folder)
        assert (tokenizer.chat_template, tokenizer.eos_token_id) == (CHATML, END)
        assert AutoModelForCausalLM.from_pretrained(result.folder).generation_config.eos_token_id == [END, EOS]


def test_a_templates_new_markers_become_tokens(world, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": [user("q"), assistant("a")]}])
    flags = world.flags("sft", dataset_name=data, chat_template_path=stand_in("smollm2", tmp_path / "source"))
    flags |= dict(eos_token="<|im_end|>")
    result = run("sft", tmp_path / "out", flags)
    tokenizer, model = AutoTokenizer.from_pretrained(result.folder), AutoModelForCausalLM.from_pretrained(result.folder)
    assert tokenizer.chat_template == (FOLDER / "smollm2.jinja").read_text() and "[[a<|im_end|>]]" in result.stdout
    assert len(tokenizer) == model.config.vocab_size == len(make_tokenizer()) + 2
    assert_refused(run("sft", tmp_path / "lora", flags | dict(lora_r=4), check=False), "adds tokens")
