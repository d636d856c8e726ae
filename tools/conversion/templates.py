"""A tokenizer with its chat template: what the template writes around a message, and what it leaves out."""

import copy
import itertools
import json
import re
from typing import TypeVar

from .cells import REASONING, Chat
from .errors import DataError, one_line

Value = TypeVar("Value")

BREAK = "\ufdd0"  # a noncharacter that no token spans: one inside a special token's name keeps that name text
MARK = "~%HERE%~"  # finds a part of a message in what a chat template writes
INSIDE_A_NAME = re.compile(r"(?<=.)\b|(?=.$)")  # the first edge of a word, or else before the last character
STAYS_A_TOKEN = re.compile(r"(?i)^\s*$|think\W$")  # spaces and <think> tags, which a message may hold


class Encoder:
    def __init__(self, folder: str, stop_ids: list[int]) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.stop_ids = stop_ids  # those that end a response, the EOS first
        self.added_tokens = self.tokenizer.added_tokens_decoder
        self.newline = self.ids_of("\n")
        first = self.tokenizer.encode("a")[:1]
        self.bos = [token for token in first if token in (self.tokenizer.bos_token_id, self.tokenizer.cls_token_id)]

        # Ask the template how it ends the last turn and an earlier one, which is not always with a stop id.
        chat = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
        ending: list[int] = []
        self.between: list[int] = []  # what follows the text of an earlier turn, up to the next cue
        try:
            ending = self.encode(self.after(chat[:2], 1, {}))
            self.between = self.encode(self.after(chat, 1, {"add_generation_prompt": True}))
        except DataError:  # plain text needs no template, and a chat will meet the same error with its row's number
            pass
        self.ends_with_stop = any(token in stop_ids for token in ending)

        names = [MARK]
        for token, added in self.added_tokens.items():
            if added.special or token in stop_ids or token in self.between:
                names.append(str(added))
        self.markers = re.compile("|".join(re.escape(name) for name in names if not STAYS_A_TOKEN.search(name)))

    def ids_of(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def literal(self, value: Value) -> Value:
        """A copy of text, or of anything that JSON can hold, in which no special token's name is read as that token."""
        text = json.dumps(value, ensure_ascii=False, default=str)
        broken = self.markers.sub(lambda name: INSIDE_A_NAME.sub(BREAK, name[0], count=1), text)
        return json.loads(broken)

    def encode(self, text: str) -> list[int]:
        """What follows a BREAK is read after a newline, or SentencePiece would put a space before it."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"it holds {text[error.start]!r}, which is half of a character: mend it") from None
        first, *pieces = text.split(BREAK)
        ids = self.ids_of(first)
        for piece in pieces:
            joined = self.ids_of("\n" + piece)
            if joined[: len(self.newline)] == self.newline:
                ids += joined[len(self.newline) :]
            else:
                ids += self.ids_of(piece)
        return ids

    def encode_start(self, text: str) -> list[int]:
        """Plain text at the start of a sequence, with one BOS if the tokenizer writes one."""
        ids = self.encode(text)
        if not ids or ids[:1] == self.bos:
            return ids
        return self.bos + ids

    def keep_end(self, ids: list[int], length: int) -> list[int]:
        """Cut from the left, sparing a BOS."""
        if len(ids) <= length:
            return ids
        if length > 1 and ids[0] in (self.tokenizer.bos_token_id, *self.bos):
            return ids[:1] + ids[1 - length :]
        return ids[-length:]

    def split_stop(self, text: str) -> tuple[str, list[int]]:
        """An answer without the stop token in which it may end, and the id that ends it."""
        for stop in self.stop_ids:
            name = self.tokenizer.convert_ids_to_tokens(stop)
            if name and text.rstrip().endswith(name):
                return text.rstrip().removesuffix(name), [stop]
        return text, self.stop_ids[:1]

    def render(self, chat: Chat, options: dict) -> str:
        if not self.tokenizer.chat_template:
            raise DataError("a chat needs the chat template, and there is none: give --chat_template_path")
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, **options)
        except Exception as error:  # a template is a program, which may fail in any way
            problem = f"the chat template fails ({one_line(error)}): mend the chat or give --chat_template_path"
            raise DataError(problem) from None

    def renders(self, chat: Chat, options: dict) -> bool:
        try:
            self.render(chat, options)
        except DataError:
            return False
        return True

    def after(self, chat: Chat, i: int, options: dict) -> str:
        """What the template writes after the text of message i, or after the name of its last tool call."""
        message = copy.deepcopy(chat[i])
        if "tool_calls" in message:
            function = message["tool_calls"][-1]["function"]
            function["name"] = f"{function['name']}{MARK}"
        else:
            message["content"] += MARK
        text = self.render([*chat[:i], message, *chat[i + 1 :]], options)
        return text.split(MARK, 1)[-1].replace(MARK, "")

    def check(self, chat: Chat, options: dict) -> None:
        """Stop if the template fails on a chat, or leaves out any part of it but an earlier turn's reasoning."""
        marked, parts = mark_parts(chat)
        try:
            text = self.render(marked, options)
        except DataError as error:
            raise DataError(error.problem, self.ways_to_render(chat, options)) from None
        lost = {part: choice for part, choice in parts.items() if MARK + part not in text}
        if options.get("tools") and text == self.render(marked, options | {"tools": None}):
            lost["`tools`"] = {"--drop tools": "to leave them out"}
        if lost:
            problem = f"the chat template leaves out {', '.join(sorted(lost))} (--chat_template_path takes another)"
            choices = dict(itertools.chain.from_iterable(choice.items() for choice in lost.values()))
            if not all(lost.values()):  # no flag would mend all of it
                choices = {}
            if len(choices) > 1:
                choices = {" ".join(choices): "to do without those"}
            raise DataError(problem, choices)

    def ways_to_render(self, chat: Chat, options: dict) -> dict[str, str]:
        """The flags after which the template would no longer fail on this chat."""
        choices = {}
        if chat[0]["role"] == "system" and chat[1:] and self.renders(chat[1:], options):
            choices["--system_to_user"] = "to move the system's text into the user's turn"
        changed = copy.deepcopy(chat)
        for message in changed:
            for call in message.get("tool_calls", []):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        if changed != chat and self.renders(changed, options):
            choices["--arguments_as_text"] = "to give it a call's arguments as text"
        return choices


def mark_parts(given: Chat) -> tuple[Chat, dict[str, dict[str, str]]]:
    """A copy in which each part ends in a MARK and its own name; and by that name, the flag that does without it."""
    chat = copy.deepcopy(given)
    parts: dict[str, dict[str, str]] = {}

    def mark(holder: dict, key: str, part: str, choice: dict[str, str]) -> None:
        if str(holder[key]).strip():
            holder[key] = f"{holder[key]}{MARK}{part}"
            parts[part] = choice

    last = chat[-1]
    no_reasoning = {"--no_reasoning": "to leave it out"}
    if last["role"] == "assistant" and re.search(r"(?s)<think>\s*\S.*</think>", last["content"]):
        last["content"] = last["content"].replace("</think>", f"{MARK}the reasoning</think>")
        parts["the reasoning"] = no_reasoning
    for key in REASONING:
        if key in last:
            mark(last, key, "the reasoning", no_reasoning)
    for number, message in enumerate(chat, 1):
        choice = {}
        if number == 1 and message["role"] == "system":
            choice = {"--system_to_user": "to move the system's text into the user's turn"}
        elif "tool_calls" in message:
            choice = {"--no_call_text": "to leave out the text beside a tool call"}
        mark(message, "content", f"the text of message {number} ({message['role']})", choice)
    calls = [call for message in chat for call in message.get("tool_calls", [])]
    for number, call in enumerate(calls, 1):
        mark(call["function"], "name", f"tool call {number}.", {})
    return chat, parts
