"""examples/toolbox.py: schemas, calls in each model's format, failures and timeouts."""

import asyncio
import json
import threading

import pytest
from stand_ins import stand_in
from transformers import AutoTokenizer

from examples.toolbox import Toolbox


def repeat(text: str, times: int) -> list[str]:
    """Repeat a text.

    Args:
        text: What to repeat.
        times: How often.
    """
    return [text] * times


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


async def ask(toolbox, said):
    replies = await toolbox([{"role": "assistant", "content": said}], prompt=[])
    return replies and [reply["content"] for reply in replies]


def answers(toolbox, said):
    return asyncio.run(ask(toolbox, said))


def test_the_schema_comes_from_the_hints_and_the_docstring():
    [schema] = Toolbox([repeat]).schemas
    assert schema["function"]["description"] == "Repeat a text."
    assert schema["function"]["parameters"]["properties"]["times"] == {"type": "integer", "description": "How often."}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "nemotron_3_nano", "glm4moe", "llama3_1"])
def test_a_call_is_read_as_the_models_template_writes_it(template, tmp_path):
    """The text "007" must stay text, and the 2 become a number, even where the format has no quotes."""
    tokenizer = AutoTokenizer.from_pretrained(stand_in(template, tmp_path))
    function = {"name": "repeat", "arguments": {"text": "007 {é}", "times": 2}}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "QQQ"}, turn], return_dict=False)
    said = tokenizer.decode(ids, skip_special_tokens=True).split("QQQ")[1]
    toolbox = Toolbox([repeat], model=str(tmp_path))
    assert answers(toolbox, said) == ['["007 {é}", "007 {é}"]']
    assert answers(toolbox, said.replace(" {é}", "")) == ['["007", "007"]']
    assert answers(toolbox, "That is all.") is None


@pytest.mark.parametrize("template", ["smollm2", "gptoss", "deepseekv3"])
def test_a_model_whose_calls_cannot_be_read_is_refused(template, tmp_path):
    with pytest.raises(ValueError, match="in no format"):
        Toolbox([repeat], model=str(stand_in(template, tmp_path)))


@pytest.mark.parametrize(
    "said, message",
    [
        (call("rm"), "error: there is no such tool, only repeat"),
        (call("repeat", text="a"), "error: repeat() missing 1 required positional argument: 'times'"),
        ('<tool_call>{"name": </tool_call>', "error: the tool call is not well formed"),
        ('<tool_call>{"name": []}</tool_call>', "error: the tool call is not well formed"),
        (call("repeat", text="\ud800", times=1), '["?"]'),
    ],
)
def test_a_mistake_gets_a_message(said, message):
    assert answers(Toolbox([repeat]), said) == [message]


@pytest.mark.parametrize("error", [SystemExit(3), StopIteration(), KeyError()])
def test_whatever_a_tool_raises_gets_a_message(error):
    def fail():
        """Fail."""
        raise error

    [reply] = answers(Toolbox([fail]), call("fail"))
    assert reply.startswith(f"error: {type(error).__name__}")


def test_a_call_that_hangs_gets_a_message_and_the_next_is_answered():
    release = threading.Event()

    def block():
        """Hang."""
        release.wait()

    async def wait():
        """Hang."""
        await asyncio.Event().wait()

    said = call("block") + call("wait") + call("repeat", text="a", times=1)
    replies = answers(Toolbox([block, wait, repeat], timeout=0.5), said)
    release.set()
    assert replies == ["error: no result within 0.5 seconds"] * 2 + ['["a"]']


def test_plain_functions_of_many_episodes_run_side_by_side():
    everyone = threading.Barrier(40)

    def meet():
        """Return when all have come."""
        return everyone.wait(10)

    async def episodes(toolbox):
        return await asyncio.gather(*(ask(toolbox, call("meet")) for _ in range(40)))

    assert sorted(int(reply) for [reply] in asyncio.run(episodes(Toolbox([meet])))) == list(range(40))
