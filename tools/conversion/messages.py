"""Rewrite chats of other layouts in transformers' chat format."""

import json
import re
import shlex

from .cells import REASONING, ROLES, Chat, Message, parse
from .errors import DataError
from .flags import Flags

# Other names for a role, and for a message's key.
SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "ai": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
KEYS = {
    "from": "role",
    "value": "content",
    "function_call": "tool_calls",
    "loss": "weight",
    "train": "weight",
    "training": "weight",
}
CALLERS = ("function_call", "tool_call")  # roles of a message whose text is the assistant's tool call
PAIR_KEYS = SPEAKERS | {"input": "user", "output": "assistant"}  # of an object that holds a question with its answer

CHAT_COLUMNS = ("messages", "conversations", "history")  # which hold nothing but chats
START_OF_CHAT = re.compile(r"""\s*(\[\s*)?\{\s*['"](role|content|from|value)['"]\s*:""")
KNOWN_SPEAKER = re.compile(rf"""(?i)['"](role|from)['"]\s*:\s*['"]({"|".join([*ROLES, *SPEAKERS])})['"]""")


def is_stored_chat(text: str) -> bool:
    """Whether a text is messages that were written out. Other JSON, such as [{"from": "LIS", "to": "OSL"}], is not."""
    if not START_OF_CHAT.match(text):
        return False
    if KNOWN_SPEAKER.search(text) and re.search(r"""['"](content|value|tool_calls)['"]\s*:""", text):
        return True
    try:
        items = parse(text)
    except DataError:
        return False
    if not isinstance(items, list):
        return False
    return all(isinstance(item, dict) and set(item) in ({"role", "content"}, {"from", "value"}) for item in items)


def convert_chat(flags: Flags, column: str, cell: object) -> object:
    """A cell's messages in transformers' chat format. Plain text is left as it is."""
    if isinstance(cell, str):
        is_list = re.match(r"\s*\[\s*[\[({\]]", cell)
        if is_stored_chat(cell) or (column in CHAT_COLUMNS and is_list):
            cell = parse(cell)
    if isinstance(cell, dict):
        cell = [cell]
    if not isinstance(cell, list):
        return cell
    chat: Chat = []
    for item in cell:
        for given in messages_in(flags, column, item):
            message = convert_message(flags, given)
            if given.get("role") == "tool_call" and chat and chat[-1]["role"] == "assistant":  # a part of the same turn
                chat[-1]["tool_calls"] = chat[-1].get("tool_calls", []) + message["tool_calls"]
            else:
                chat.append(message)
    return chat


def messages_in(flags: Flags, column: str, item: object) -> Chat:
    """An item of a chat is one message, or a question with its answer."""
    if column == "history" and isinstance(item, list | tuple) and len(item) == 2:
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    if not isinstance(item, dict):
        problem = f"`{column}` holds neither text nor messages (save one record a row)"
        raise DataError(problem, {f"--drop {column}": "to leave it out"})
    if not is_turn_pair(item):
        return [item]
    turns = []
    for key, text in item.items():
        if text in (None, "") and pair_role(key) != "assistant" or key.lower() in flags.drop:
            continue
        if pair_role(key) not in ("system", "user", "assistant"):
            raise DataError(f"a turn has the unknown key `{key}`", {f"--drop {shlex.quote(key)}": "to leave it out"})
        turns.append({"role": pair_role(key), "content": text})
    return sorted(turns, key=lambda turn: ["system", "user", "assistant"].index(turn["role"]))


def pair_role(key: str) -> str:
    return PAIR_KEYS.get(key.lower(), key.lower())


def is_turn_pair(item: Message) -> bool:
    """Such as {"human": "Name a tree.", "assistant": "Oak."}."""
    return {"user", "assistant"} <= {pair_role(key) for key in item} and not {"role", "from"} & set(item)


def convert_message(flags: Flags, given: Message) -> Message:
    message = name_keys(flags, given)
    speaker = str(message.pop("role", "")).strip().lower()
    role = speaker
    if speaker not in ROLES:
        role = flags.rename.get(speaker, SPEAKERS.get(speaker, speaker))
    if role in CALLERS:
        role = "assistant"
        message["tool_calls"] = message.pop("content", "")
    if not role:
        raise DataError(
            f"a message has no role, only {list(given)}", {"--rename KEY=role": "for the key that holds it"}
        )
    if role not in ROLES:
        flag = f"--rename {shlex.quote(f'{speaker}=ROLE')}"
        raise DataError(f"the role {speaker!r} is unknown", {flag: f"with one of {', '.join(ROLES)}"})

    has_text = {"content", "value", "tool_calls"} & {*given, *message}
    unknown = sorted(set(message) - {"content", "weight", *ROLES[role]})
    if unknown:
        key = unknown[0]
        choices = {f"--drop {shlex.quote(key)}": "to leave it out"}
        if "content" not in message:
            choices = {f"--rename {shlex.quote(f'{key}=content')}": "if it is the text"}
        raise DataError(f"a message of the {role} has the unknown key {key!r}", choices)
    if not has_text:
        raise DataError(f"a message of the {role} has no `content`: give it one, or take it out")
    content = convert_content(message.pop("content", ""))
    message = {"role": role, "content": content} | message

    if "weight" in message:
        if message["weight"] not in (0, 1):
            problem = f"a message's `weight` is {message['weight']!r}, not 0 or 1"
            key = next(key for key in given if (KEYS | flags.rename).get(key.lower(), key.lower()) == "weight")
            raise DataError(problem, {f"--drop {key}": "to train on every turn"})
        message["weight"] = int(message["weight"])
    if "tool_calls" in message:
        message["tool_calls"] = convert_calls(flags, message["tool_calls"])
        if flags.no_call_text:
            message["content"] = ""
    if flags.no_reasoning and role == "assistant":
        message = {key: value for key, value in message.items() if key not in REASONING}
        message["content"] = message["content"].split("</think>")[-1].lstrip("\n")
    return message


def name_keys(flags: Flags, given: Message) -> Message:
    """A message's filled keys under transformers' names. --rename and --drop spare the keys that have those."""
    spared = ["role", "content", "tool_calls"]
    if given.get("role") in ("tool", "function"):
        spared.append("name")
    message: Message = {}
    for key, value in given.items():
        if value in (None, []):  # Parquet fills in the keys of other messages
            continue
        name = key
        if key not in spared:
            if key.lower() in flags.drop:
                continue
            name = (KEYS | flags.rename).get(key.lower(), key.lower())
        if name in message and message[name] != value:
            choices = {f"--drop {shlex.quote(key)}": "to leave out the later one"}
            raise DataError(f"a message has two values for `{name}`", choices)
        message[name] = value
    return message


def convert_content(content: object) -> str:
    """A message's text. It may be given in parts, and a tool may answer with an object."""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        return "".join(text_of_part(part) for part in content)
    if isinstance(content, list | dict):
        return json.dumps(content, ensure_ascii=False, default=str)
    return str(content)


def text_of_part(part: Message) -> str:
    if part["type"] not in ("text", "input_text", "output_text"):
        raise DataError(f"a message has a part of type {part['type']}, not text (images: examples/dpo_vision.py)")
    for key in ("text", "value"):
        if isinstance(part.get(key), str):
            return part[key]
    raise DataError("a part of a message has no `text`: give it one, or take it out")


def convert_calls(flags: Flags, cell: object) -> list[dict]:
    calls = as_functions(cell)
    for call in calls:
        arguments = parse(call["function"].get("arguments") or {})
        if flags.arguments_as_text:  # reading the row takes off one layer of JSON, and the template gets the other
            arguments = json.dumps(json.dumps(arguments, ensure_ascii=False))
        call["function"] = call["function"] | {"arguments": arguments}
    return calls


def as_functions(cell: object) -> list[dict]:
    """Tools or tool calls, each in the wrapper that chat templates read."""
    given = parse(cell)
    if not isinstance(given, list):
        given = [given]
    functions = []
    for item in map(parse, given):
        if not isinstance(item, dict) or "function" not in item:
            item = {"type": "function", "function": item}
        if not isinstance(item["function"], dict) or "name" not in item["function"]:
            raise DataError(f"a tool or a tool call has no `name`: mend {str(item['function'])[:60]!r}")
        functions.append(dict(item))
    return functions
