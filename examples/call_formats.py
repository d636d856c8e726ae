"""How models write tool calls. Each format is a response template, which transformers' `parse_response` reads."""

from functools import cache

from transformers import AutoTokenizer
from transformers.utils.chat_parsing import parse_response

WHOLE_CALL = {"type": "function", "function": "{content}"}
NAME_AND_ARGUMENTS = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

QWEN = {  # Qwen2.5, Qwen3 and others that took over Hermes's format
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": WHOLE_CALL,
}
QWEN_XML = {  # Qwen3.5 and Nemotron 3
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]+)>",
    "close": "</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": NAME_AND_ARGUMENTS,
}
GLM = {
    "open_pattern": r"<tool_call>(?P<name>[\w.-]+)",
    "close": "</tool_call>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
    "transform": NAME_AND_ARGUMENTS,
}
LLAMA = {  # Llama 3.1 and 3.2, which make one call a turn
    "open_pattern": r'\{\s*"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
    "close_pattern": r"\}\s*$",
    "content": "json",
    "transform": NAME_AND_ARGUMENTS,
}
FORMATS: list[dict] = [QWEN, QWEN_XML, GLM, LLAMA]


def read_calls(turn: str, call_format: dict, schemas: list[dict]) -> list[dict]:
    """The `name` and `arguments` of each call after the reasoning. A call that cannot be read raises ValueError."""
    _, _, said = turn.rpartition("</think>")
    template = {"start_anchor": "unused", "fields": {"tool_calls": call_format | {"repeats": True}}}
    message = parse_response(said, template, prefix="", tools=schemas)
    calls = [call["function"] for call in message.get("tool_calls", [])]
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise ValueError("a call needs a name")
    return calls


@cache
def format_of(model: str) -> dict:
    """The format that reads back a call which the model's own chat template wrote.

    An environment gets the policy's text without special tokens, so a format that is made of them cannot be read.
    """
    call = {"name": "forecast", "arguments": {"town": "Oslo"}}
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "id": "123456789", "function": call}],
    }
    tokenizer = AutoTokenizer.from_pretrained(model)
    problem = f"the chat template of {model} writes tool calls in no format of examples/call_formats.py"
    try:
        ids = tokenizer.apply_chat_template([{"role": "user", "content": "Will it rain?"}, turn], return_dict=False)
    except TypeError as error:  # some templates take the arguments only as JSON text
        raise ValueError(problem) from error
    _, _, written = tokenizer.decode(ids, skip_special_tokens=True).partition("Will it rain?")
    for call_format in FORMATS:
        try:
            if read_calls(written, call_format, schemas=[]) == [call]:
                return call_format
        except ValueError:
            continue
    raise ValueError(problem)
