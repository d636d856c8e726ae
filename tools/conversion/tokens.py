"""Give a prompt and its answers their token ids, and cut them to the run's lengths."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from .cells import Chat, as_chat
from .errors import DataError
from .layouts import Sample, Skip
from .templates import BREAK, Encoder

MIN_PROMPT = 16  # the tokens of a plain prompt that a long response must leave

Encoded = tuple[list[int], list[bool]]  # a chat's ids, and which of them are trained
EncodeChat = Callable[[Encoder, Chat, Chat, dict], Encoded]


@dataclass
class Limits:
    max_prompt_length: int
    max_length: int  # of a prompt with one response; for a prompt alone, the room that the context leaves to it


@dataclass
class Tokenized:
    prompt: list[int]
    responses: list[list[int]] = field(default_factory=list)
    masks: list[list[bool]] = field(default_factory=list)  # of each response: True where the assistant wrote it
    truncated: bool = False


# ---- Prompts to sample from ------------------------------------------------------------------------------------------


def tokenize_prompt(encoder: Encoder, limits: Limits, sample: Sample) -> Tokenized:
    """Plain text may lose its start, but a chat is whole or skipped."""
    if isinstance(sample.prompt, str):
        ids = encoder.encode_start(sample.prompt)
        if not ids:
            raise Skip("an empty prompt")
        kept = encoder.keep_end(ids, limits.max_prompt_length)
        if len(kept) > limits.max_length:
            problem = f"it has {len(ids)} tokens, and --response_length leaves {limits.max_length}"
            raise DataError(f"{problem}: give --max_prompt_length {limits.max_length} to cut its start")
        return Tokenized(kept, truncated=kept != ids)
    chat = encoder.literal(sample.prompt)
    options = encoder.literal(sample.options)
    if is_open(chat):
        options["continue_final_message"] = True
    else:
        options["add_generation_prompt"] = True
    encoder.check(chat, options)
    ids = encoder.encode(encoder.render(chat, options))
    if len(ids) > min(limits.max_prompt_length, limits.max_length):
        raise Skip("a long chat")
    return Tokenized(ids)


def is_open(prompt: Chat) -> bool:
    """Whether a prompt ends inside an assistant's turn."""
    return bool(prompt) and prompt[-1]["role"] == "assistant" and "tool_calls" not in prompt[-1]


# ---- Prompts with answers --------------------------------------------------------------------------------------------


def tokenize_answers(encoder: Encoder, limits: Limits, sample: Sample, encode_chat: EncodeChat) -> Tokenized:
    if isinstance(sample.prompt, list):
        return tokenize_chats(encoder, limits, sample, encode_chat)
    if not sample.answers:  # a whole text, whose first token nothing predicts
        text, stop = encoder.split_stop(sample.prompt)
        ids = encoder.encode_start(text)
        return fit_text(encoder, limits, ids[:1], [ids[1:] + stop])
    responses = []
    for answer in sample.answers:
        text, stop = encoder.split_stop(str(answer))
        responses.append(encoder.encode(BREAK + encoder.literal(text)) + stop)
    return fit_text(encoder, limits, encoder.encode_start(sample.prompt), responses)


def fit_text(encoder: Encoder, limits: Limits, prompt: list[int], responses: list[list[int]]) -> Tokenized:
    """Plain text loses its prompt's start. If too little of that would be left, the responses lose their ends too."""
    if not prompt:
        raise Skip("an empty prompt")
    half = limits.max_length // 2
    room = limits.max_length - max(len(response) for response in responses)
    if room < min(MIN_PROMPT, half):
        room = half
    kept = encoder.keep_end(prompt, min(limits.max_prompt_length, room))
    cut = [response[: limits.max_length - len(kept)] for response in responses]
    masks = [[True] * len(response) for response in cut]
    return Tokenized(kept, cut, masks, truncated=kept != prompt or cut != responses)


def tokenize_chats(encoder: Encoder, limits: Limits, sample: Sample, encode_chat: EncodeChat) -> Tokenized:
    """The prompt is all that the answers share before a trained token. A chat is cut by whole late turns."""
    prompt = encoder.literal(as_chat(sample.prompt, "user"))
    options = encoder.literal(sample.options)
    chats = []
    for answer in sample.answers:
        turns = [dict(message) for message in as_chat(answer, "assistant")]
        for message in turns:
            if message["role"] == "assistant":  # the template writes the stop token
                message["content"], _ = encoder.split_stop(message["content"])
        chats.append(encode_chat(encoder, prompt, encoder.literal(turns), options))
    if not all(any(trained) for _, trained in chats):
        raise Skip("no prompt with an answer")

    openings = [ids[: trained.index(True)] for ids, trained in chats]
    start = shared_length(openings[0], openings[-1])
    row = Tokenized(openings[0][:start])
    for ids, trained in chats:
        ends = [t + 1 for t in range(len(ids)) if trained[t] and (t + 1 == len(ids) or not trained[t + 1])]
        fitting = [end for end in ends if end <= limits.max_length]
        if not fitting or start > limits.max_prompt_length:
            raise Skip("a first exchange that is too long")
        row.responses.append(ids[start : fitting[-1]])
        row.masks.append(trained[start : fitting[-1]])
        if fitting != ends:
            row.truncated = True
    return row


def shared_length(first: list[int], second: list[int]) -> int:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length


def join_chat(prompt: Chat, answer: Chat) -> Chat:
    """An answer continues the assistant's turn in which its prompt ends."""
    if not is_open(prompt) or answer[0]["role"] != "assistant":
        return prompt + answer
    joined = prompt[-1] | answer[0] | {"content": prompt[-1]["content"] + answer[0]["content"]}
    return [*prompt[:-1], joined, *answer[1:]]


def encode_whole(encoder: Encoder, prompt: Chat, answer: Chat, options: dict) -> Encoded:
    """For a reward model: a chat's ids as `apply_chat_template` gives them, and which of them are its last turn's."""
    chat = join_chat(prompt, answer)
    encoder.check(chat, options)
    ids = encoder.encode(encoder.render(chat, options))
    opening = []
    if len(chat) > 1:
        opening = encoder.encode(encoder.render(chat[:-1], options | {"add_generation_prompt": True}))
    start = min(shared_length(ids, opening), len(ids) - 1)
    if start <= 0:
        return ids, [False] * len(ids)
    return ids, [False] * start + [True] * (len(ids) - start)


def encode_turns(encoder: Encoder, prompt: Chat, answer: Chat, options: dict) -> Encoded:
    """For a policy: a chat's ids, and which of them the assistant wrote, each turn from its cue through its stop id."""
    chat = join_chat(prompt, answer)
    first = max(1, len(chat) - len(answer))
    turns = [i for i in range(first, len(chat)) if chat[i]["role"] == "assistant"]
    while turns and not chat[turns[-1]].get("weight", 1):
        turns.pop()
    chat = chat[: max(turns, default=0) + 1]  # messages after the last trained turn change nothing
    encoder.check(chat, options)
    text = encoder.render(chat, options)
    if not turns:
        return [], []

    starts = []
    for i in turns:
        start = start_of_turn(encoder, chat, i, text, options)
        begun = prompt[i]["content"].lstrip() if i < len(prompt) else ""  # the prompt holds the start of this turn
        if begun not in text[start:]:
            raise DataError("the chat template rewrites the turn that the prompt begins: give --chat_template_path")
        starts.append(text.index(begun, start) + len(begun))

    ids = encoder.encode(text[: min(starts)])
    trained = [False] * len(ids)
    for i, start, following in zip(turns, starts, [*starts[1:], len(text)], strict=True):
        piece = encoder.encode(BREAK + text[start:following])  # a turn, and all up to the next one
        if i == turns[-1]:
            piece += stops_after(encoder, chat, options)
        end = end_of_turn(encoder, piece, i)
        if i == turns[-1]:
            piece = piece[:end]
        ids += piece
        trained += [bool(chat[i].get("weight", 1))] * end + [False] * (len(piece) - end)
    return ids, trained


def start_of_turn(encoder: Encoder, chat: Chat, i: int, text: str, options: dict) -> int:
    """Where in the chat's text the assistant would start to generate message i.

    A template may write earlier turns anew as the chat grows, so the place is counted from the end.
    """
    cue = encoder.after(chat[:i], i - 1, options | {"add_generation_prompt": True})
    rest = encoder.after(chat, i - 1, options)
    common = os.path.commonprefix([cue, rest])
    if common != cue:
        common = re.sub(r"<[^<>]*$", "", common)  # they part inside a tag, which belongs to the turn as a whole
    return len(text) - len(rest) + len(common)


def stops_after(encoder: Encoder, chat: Chat, options: dict) -> list[int]:
    """Ids that may end a last turn which the template leaves open: the marker of the next turn, or else the EOS."""
    if encoder.ends_with_stop:
        return encoder.stop_ids[:1]
    reply = {"role": "tool" if "tool_calls" in chat[-1] else "user", "content": "?"}
    later = encoder.encode(encoder.after([*chat, reply], len(chat) - 1, options))
    return [token for token in later if token in encoder.stop_ids] + encoder.stop_ids[:1]


def end_of_turn(encoder: Encoder, piece: list[int], i: int) -> int:
    """How many of these ids the assistant wrote as message i."""
    for t, token in enumerate(piece):
        if token in encoder.stop_ids:
            return t + 1
    marker = encoder.between[0] if encoder.between else None  # gpt-oss ends an earlier turn with no stop id
    if marker in encoder.added_tokens and marker in piece:
        return piece.index(marker) + 1
    raise DataError(f"the chat template ends message {i + 1} with no marker (--chat_template_path takes another)")
