"""The kinds of value that a row holds, and what all parts of the converter ask of one."""

import ast
import json
import re
import warnings
from typing import Any

from .errors import DataError

Record = dict[str, Any]  # a row, by column. A cell is anything that JSON or Arrow can hold.
Message = dict[str, Any]
Chat = list[Message]
Text = str | Chat  # plain text, or messages

# Columns
CHATS = ("prompt", "completion", "messages", "conversations", "chosen", "rejected", "history")  # may hold messages
DOUBTFUL = ("system", "input", "history", "label", "functions", "tools", "image", "images")  # are never left unread
OTHERS = ("conversation", "text", "instruction", "chat_template_kwargs", "margin", "tokenized")
READ = {*CHATS, *DOUBTFUL, *OTHERS}  # all that have a meaning for a script

# Messages
REASONING = ("reasoning_content", "reasoning", "thinking")
# The roles of transformers' chat format, each with the keys that it may have beside `role`, `content` and `weight`.
ROLES = {
    "system": (),
    "developer": (),
    "user": (),
    "assistant": ("tool_calls", *REASONING),
    "tool": ("name", "tool_call_id"),
}


def is_empty(cell: object) -> bool:
    return cell in (None, "", []) or cell != cell  # pandas writes an empty cell as NaN


def paragraphs(*cells: object) -> str:
    return "\n\n".join(str(cell) for cell in cells if not is_empty(cell))


def as_chat(text: Text, role: str) -> Chat:
    if isinstance(text, list):
        return text
    if not text:
        return []
    return [{"role": role, "content": text}]


def parse(cell: object) -> Any:
    """A list or an object that was stored as JSON, or as Python or NumPy prints it."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except ValueError:
        with_commas = re.sub(r"\}\s*\n\s*\{", "}, {", cell.strip())  # NumPy prints none between items
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(with_commas)
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise DataError(f"{cell[:60]!r} is neither JSON nor a Python literal: mend it") from None


def depth(cell: object) -> int:
    """How many lists and objects lie inside one another."""
    levels = 0
    containers = [cell]
    while True:
        containers = [each for each in containers if isinstance(each, list | dict)]
        if not containers:
            return levels
        levels += 1
        inner: list[object] = []
        for container in containers:
            if isinstance(container, dict):
                inner += container.values()
            elif isinstance(container, list):
                inner += container
        containers = inner


def to_json(record: Record) -> str:
    return json.dumps(record, ensure_ascii=False, default=str)


def to_line(record: Record) -> bytes:
    """Half an emoji has no UTF-8, so it is written as the escape that JSON has for it."""
    return f"{to_json(record)}\n".encode(errors="backslashreplace")
