"""Read a row in a common layout (TRL's, ShareGPT's, Alpaca's or HH's) as a prompt with its answers.

A run resumes only on the same rows, so what a row is read as here must stay as it is. New layouts go into columns.py
and messages.py, which see only the rows that are refused here.
"""

import json
import os
import shlex
from dataclasses import dataclass, field

from .cells import ROLES, Chat, Message, Record, Text, as_chat, is_empty, paragraphs
from .errors import DataError
from .messages import START_OF_CHAT, is_stored_chat

HH_MARKER = "\n\nAssistant:"
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Skip(Exception):
    """The row is left out, and the message says what for."""


@dataclass
class Sample:
    """All is plain text, or all is chats. A whole text has no answer, and neither has a prompt to sample from."""

    prompt: Text
    answers: list[Text] = field(default_factory=list)
    options: dict = field(default_factory=dict)  # for the chat template: `tools`, and `chat_template_kwargs`


# ---- Cells -----------------------------------------------------------------------------------------------------------


def as_text(cell: object) -> Text:
    """Text, or a copy of messages in transformers' chat format. No messages are the empty text."""
    if isinstance(cell, dict):
        cell = [cell]
    if isinstance(cell, list):
        return [as_message(item) for item in cell] or ""
    if is_empty(cell):
        return ""
    text = str(cell)
    start = START_OF_CHAT.match(text)
    if start and "[" in start[0] and "value" not in start[0] and is_stored_chat(text):
        raise DataError("a chat is stored as text")
    return text


def as_message(given: object) -> Message:
    if not isinstance(given, dict):
        raise DataError("a cell holds neither text nor messages")
    message = {key: value for key, value in given.items() if value not in (None, [])}  # Parquet fills in keys
    if "from" in message and "value" in message:
        speaker = str(message.pop("from"))
        message["content"] = message.pop("value")
        message["role"] = SHAREGPT_ROLES.get(speaker, speaker)
    role = str(message.get("role"))
    if role not in ROLES or not set(message) <= {"role", "content", "weight", *ROLES[role]}:
        raise DataError(f"a message has an unknown role or key: {role!r} with {list(message)}")
    if not {"content", "tool_calls"} & {*given, *message}:
        raise DataError("a message has no `content`")
    if message.get("weight", 1) not in (0, 1):
        raise DataError("a message's `weight` is not 0 or 1")
    if "tool_calls" in message:
        message["tool_calls"] = as_calls(message["tool_calls"])
    message["content"] = as_content(message.get("content", ""))
    return message


def as_content(content: object) -> str:
    if isinstance(content, list):
        if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            return "".join(part["text"] for part in content)
    if isinstance(content, list | dict):
        raise DataError("a message's `content` is neither text nor parts with `text`")
    return str(content)


def as_calls(cell: object) -> list[dict]:
    """Tool calls whose arguments are no longer JSON text."""
    if not isinstance(cell, list):
        raise DataError("`tool_calls` holds no list")
    calls = []
    for call in cell:
        if not isinstance(call, dict) or not isinstance(call.get("function"), dict) or "name" not in call["function"]:
            raise DataError("a tool call has no `function` with a `name`")
        arguments = from_json(call["function"].get("arguments"), "arguments") or {}
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return calls


def from_json(cell: object, name: str) -> object:
    if is_empty(cell):
        return None
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except ValueError as error:
        raise DataError(f"`{name}` is not JSON: {error}") from None


# ---- Columns. Each function takes the columns that it reads out of the record. ---------------------------------------


def missing(record: Record, name: str) -> DataError:
    choices = {f"--rename COLUMN={name}": "if a column holds it"}
    return DataError(f"there is no `{name}`, only {list(record)}", choices)


def unknown_columns(record: Record, wanted: str, choices_for_text: dict[str, str]) -> DataError:
    """No column has a name that the script reads. A column of objects is most likely the chat."""
    choices = {}
    for name, cell in record.items():
        if (isinstance(cell, list) and cell and isinstance(cell[0], dict)) or is_stored_chat(str(cell)):
            choices[f"--rename {shlex.quote(f'{name}=messages')}"] = "if it is the chat"
    problem = f"there is no {wanted}, only {list(record)} (is a title above the header?)"
    return DataError(problem, choices or choices_for_text)


def is_alpaca(record: Record) -> bool:
    return "instruction" in record and not {"prompt", "messages", "text"} & set(record)


def with_trl_names(given: Record, has_template: bool) -> Record:
    """A copy of the row, in which ShareGPT's and Alpaca's columns have become TRL's."""
    record = dict(given)
    if "conversations" in record and not {"prompt", "messages", "text"} & set(record):
        name = "prompt" if "chosen" in record else "messages"
        record[name] = record.pop("conversations")
    elif is_alpaca(record):
        question = paragraphs(pop_plain_text(record, "instruction"), pop_plain_text(record, "input"))
        if has_template:
            record["prompt"] = as_chat(question, "user")
        else:
            record["prompt"] = f"{question}\n\n" if question else ""
        if "output" in record:
            record["completion"] = record["output"]
    return record


def pop_plain_text(record: Record, name: str) -> str:
    cell = record.pop(name, "")
    holds_chat = isinstance(cell, str) and cell.lstrip().startswith("[") and is_stored_chat(cell)
    if holds_chat or (isinstance(cell, list | dict) and cell):
        better = "messages" if name == "text" else "prompt"
        raise DataError(f"`{name}` holds no plain text", {f"--rename {name}={better}": "if it is a chat"})
    return "" if is_empty(cell) else str(cell)


def pop_system(record: Record, chat: Chat) -> Chat:
    """The `system` column as a message, unless the chat starts with that already."""
    system = as_chat(as_text(record.pop("system", None)), "system")
    if not system or chat[:1] == system:
        return []
    if chat[0]["role"] == "system":
        choices = {"--prepend system": "to put it before the chat's own", "--drop system": "to leave it out"}
        raise DataError("`system` differs from the chat's own system message", choices)
    return system


def pop_options(record: Record) -> dict:
    options = from_json(record.pop("chat_template_kwargs", None), "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise DataError("`chat_template_kwargs` holds no object", {"--drop chat_template_kwargs": "to leave it out"})
    tools = from_json(record.pop("tools", None), "tools")
    if not tools:
        return dict(options)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) and "function" in tool for tool in tools):
        raise DataError("a tool has no `function`")
    return options | {"tools": tools}


def pop_pair(record: Record) -> tuple[Text, Text, Text]:
    """The prompt, the chosen answer and the rejected one. What both answers start with belongs to the prompt."""
    for name in ("chosen", "rejected"):
        if name not in record:
            raise missing(record, name)
    chosen = as_text(record.pop("chosen"))
    rejected = as_text(record.pop("rejected"))
    if "prompt" not in record and isinstance(chosen, str) and isinstance(rejected, str):
        return split_transcripts(chosen, rejected)
    prompt = as_text(record.pop("prompt", None))
    if isinstance(prompt, str) and isinstance(chosen, str) and isinstance(rejected, str):
        return prompt, chosen, rejected
    return split_chats(as_chat(prompt, "user"), as_chat(chosen, "assistant"), as_chat(rejected, "assistant"))


def split_transcripts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """HH's transcripts part after the last marker of the assistant that both share."""
    before, marker, _ = os.path.commonprefix([chosen, rejected]).rpartition(HH_MARKER)
    if chosen and rejected and not marker:
        raise DataError("the pair has no `prompt`")
    prompt = before + marker
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def split_chats(prompt: Chat, chosen: Chat, rejected: Chat) -> tuple[Chat, Chat, Chat]:
    """Chats part at the first message that differs."""
    if any(side[-1]["role"] != "assistant" for side in (chosen, rejected) if side):
        raise DataError("an answer ends in another role than the assistant's")
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if shared and prompt and chosen[0]["role"] != "assistant":  # UltraFeedback has a copy beside two whole chats
        shared_texts = {message["content"].strip() for message in chosen[:shared]}
        if all(message["content"].strip() in shared_texts for message in prompt):
            prompt = []
        elif prompt[-1]["role"] == "user":
            problem = "both answers are whole chats, and `prompt` is not in them"
            raise DataError(problem, {"--drop prompt": "if they need none"})
    return prompt + chosen[:shared], chosen[shared:], rejected[shared:]


def with_answers(record: Record, prompt: Text, *answers: Text) -> Sample:
    """If any part is a chat, then all become chats, and the columns that go with a chat are read."""
    sides = [as_chat(answer, "assistant") for answer in answers]
    for side in sides:
        turns = [message for message in side if message["role"] == "assistant"]
        if not any(turn["content"].strip() or "tool_calls" in turn for turn in turns):
            raise Skip("an empty answer")
    if all(isinstance(text, str) for text in (prompt, *answers)):
        if not prompt:
            raise Skip("an empty prompt")
        return Sample(prompt, list(answers))
    chat = as_chat(prompt, "user")
    system = pop_system(record, chat + sides[0])
    return Sample(system + chat, list(sides), pop_options(record))


def read_pair(record: Record) -> Sample:
    prompt, chosen, rejected = pop_pair(record)
    return with_answers(record, prompt, chosen, rejected)


def read_example(record: Record, takes_text: bool = False) -> Sample:
    """A prompt with its completion, a whole chat, or the chosen side of a pair."""
    if "completion" in record:
        if "prompt" not in record:
            raise missing(record, "prompt")
        prompt = as_text(record.pop("prompt"))
        return with_answers(record, prompt, as_text(record.pop("completion")))
    if "messages" in record:
        messages = record.pop("messages")
        if messages and not isinstance(messages, list) and not is_empty(messages):
            raise DataError("`messages` holds no list", {"--rename messages=text": "to train on it as it is"})
        return with_answers(record, [], as_text(messages))
    if "chosen" in record:
        prompt, chosen, _ = pop_pair(record)
        return with_answers(record, prompt, chosen)
    if "prompt" in record:
        raise missing(record, "completion")
    choices = {}
    if len(record) > 1:
        choices["--rename COLUMN=prompt OTHER=completion"] = "if two columns hold those"
    if takes_text:
        choices["--rename COLUMN=text"] = "to train on whole texts"
    raise unknown_columns(record, "`prompt` with a `completion`, and no `messages`", choices)


def read_example_or_text(record: Record) -> Sample:
    if "text" not in record or {"prompt", "completion", "messages"} & set(record):
        return read_example(record, takes_text=True)
    text = pop_plain_text(record, "text")
    if not text:
        raise Skip("an empty prompt")
    return Sample(text)


def read_prompt(record: Record) -> Sample:
    """`prompt`, or `messages` less the last answer."""
    beside_chats = isinstance(record.get("chosen") or record.get("messages"), list)
    if "prompt" in record:
        prompt = as_text(record.pop("prompt"))
    elif "messages" in record:
        prompt = as_text(record.pop("messages"))
        if isinstance(prompt, str) and prompt:
            raise DataError("`messages` holds no list", {"--rename messages=prompt": "to sample from it as it is"})
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
    else:
        raise unknown_columns(record, "`prompt` or `messages`", {"--rename COLUMN=prompt": "if a column holds it"})
    if not prompt:
        raise Skip("an empty prompt")
    if isinstance(prompt, str) and not beside_chats:  # beside chats, as in UltraFeedback, it is the user's turn
        return Sample(prompt)
    chat = as_chat(prompt, "user")
    system = pop_system(record, chat)
    return Sample(system + chat, [], pop_options(record))
