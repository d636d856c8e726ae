"""Rewrite a row of any other layout into one that layouts.py reads, and do what the flags ask."""

import os
from collections.abc import Collection

from .cells import CHATS, DOUBTFUL, OTHERS, Record, as_chat, is_empty, paragraphs
from .errors import DataError
from .flags import Flags
from .layouts import Skip, is_alpaca, pop_pair
from .messages import as_functions, convert_chat
from .sources import Source, columns_of

KNOWN = {*CHATS, *OTHERS, "system", "tools", "functions", "label", "id"}  # which hold no question and no answer
QUESTIONS = {"question", "query", "problem", "input"}
ANSWERS = {"answer", "response", "output", "solution", "target"}


def convert_row(flags: Flags, row: Record, source: Source) -> Record:
    """`row` has been through name_columns."""
    row = dict(row)
    for name in CHATS:
        if name in row:
            row[name] = convert_chat(flags, name, row[name])
    if not is_empty(row.get("tools")):
        row["tools"] = as_functions(row["tools"])
    if flags.system_to_user:
        move_system(row)
    if "chosen" in row and "rejected" in row:
        complete_pair(flags, row, source)
    before = paragraphs(*(row.pop(name, "") for name in flags.prepend))
    after = paragraphs(*(row.pop(name, "") for name in flags.append))
    if before or after:
        extend_prompt(row, before, after)
    make_chat(flags, row)
    return row


def name_columns(flags: Flags, given: Record) -> Record:
    """A copy of the row, with the names that the flags give, and then TRL's where those are certain."""
    row: Record = {}
    for name, cell in given.items():
        if name in flags.drop:
            continue
        new_name = flags.rename.get(name, name)
        if new_name in row:
            problem = f"--rename gives two columns the name `{new_name}`"
            raise DataError(problem, {f"--drop {new_name}": "to leave out the one that is replaced"})
        row[new_name] = cell
    if "conversation" in row and "conversations" not in row:
        row["conversations"] = row.pop("conversation")
    name_question_and_answer(flags, row)
    if "conversations" in row:
        name = "prompt" if {"chosen", "completion"} & set(row) else "messages"
        if name not in row:
            row[name] = row.pop("conversations")
    if "functions" in row and is_empty(row.get("tools")):
        row["tools"] = row.pop("functions")
        if "tools" in flags.drop:
            del row["tools"]
    return row


def named_columns(flags: Flags, source: Source) -> set[str]:
    """The columns that any row has, after --rename."""
    return {flags.rename.get(name, name) for name in columns_of(source)}


def name_question_and_answer(flags: Flags, row: Record) -> None:
    """A lone question and a lone answer get TRL's names, if no other column could be a part of either."""
    others = set(row) - KNOWN - {*flags.prepend, *flags.append, *flags.keep, *flags.leave}
    questions = others & QUESTIONS
    answers = others & ANSWERS
    if others != questions | answers or len(questions) > 1 or len(answers) > 1:
        return
    if questions and not {"prompt", "instruction", "messages", "conversations", "text"} & set(row):
        row["prompt"] = row.pop(questions.pop())
    if answers and "prompt" in row and not {"completion", "chosen", "messages", "conversations"} & set(row):
        row["completion"] = row[answers.pop()]  # a copy, as a reward function may ask for the old name


def move_system(row: Record) -> None:
    """--system_to_user, for a chat's own system message and for the `system` column."""
    column = paragraphs(row.pop("system", ""))
    has_chat = False
    for name in CHATS:
        chat = row.get(name)
        if not isinstance(chat, list) or not chat or chat[0]["role"] not in ("system", "user"):
            continue
        users = [message for message in chat if message["role"] == "user"]
        if not users:
            continue
        has_chat = True
        own = chat.pop(0)["content"] if chat[0]["role"] == "system" else ""
        system = own if own == column else paragraphs(column, own)
        users[-1]["content"] = paragraphs(system, users[-1]["content"])
    if column and not has_chat:
        extend_prompt(row, column, "")


def complete_pair(flags: Flags, row: Record, source: Source) -> None:
    """Give a pair its prompt. Messages after an answer's last turn change nothing, and are left out."""
    for side in ("chosen", "rejected"):
        if isinstance(row[side], list) and row[side]:
            turns = [i for i, message in enumerate(row[side]) if message["role"] == "assistant"]
            if not turns:
                raise DataError(f"`{side}` has no message of the assistant: mend its roles")
            row[side] = row[side][: turns[-1] + 1]
    if is_alpaca(row):
        return
    try:
        pop_pair(dict(row))
    except DataError as error:
        if "prompt" in row:
            raise
        if flags.shared_start:
            split_at_shared_start(row)
        elif "prompt" in named_columns(flags, source) and "prompt" not in flags.drop:
            raise Skip("no `prompt`, which other rows have") from None
        else:
            choices = {
                "--rename COLUMN=prompt": "if a column holds it",
                "--shared_start": "if it is the words that both answers start with",
            }
            raise DataError(f"{error.problem}, only {list(row)}", choices) from None


def split_at_shared_start(row: Record) -> None:
    chosen = str(row["chosen"])
    rejected = str(row["rejected"])
    cut = max(os.path.commonprefix([chosen, rejected]).rfind(" "), 0)
    row.update(prompt=chosen[:cut], chosen=chosen[cut:], rejected=rejected[cut:])


def extend_prompt(row: Record, before: str, after: str) -> None:
    """In a chat, `before` goes to the first message, and `after` to the user's last."""
    if is_alpaca(row):
        names = ["instruction"]
    else:
        if "chosen" in row and "rejected" in row:  # the prompt may lie inside the answers
            row["prompt"], row["chosen"], row["rejected"] = pop_pair(row)
        names = [name for name in ("prompt", "messages", "text") if name in row] or ["prompt"]
    for name in names:
        chat = row.get(name)
        if isinstance(chat, list) and chat:
            users = [message for message in chat if message["role"] == "user"] or chat
            chat[0]["content"] = paragraphs(before, chat[0]["content"])
            users[-1]["content"] = paragraphs(users[-1]["content"], after)
        else:
            row[name] = paragraphs(before, row.get(name), after)


def make_chat(flags: Flags, row: Record) -> None:
    """--as_chat, and a `history` of earlier turns. In Alpaca's layout those are trained too, as in LLaMA-Factory."""
    history = row["history"] if isinstance(row.get("history"), list) else []
    if not history and not flags.as_chat:
        return
    alpaca = is_alpaca(row)
    if alpaca:
        row["prompt"] = paragraphs(row.pop("instruction"), row.pop("input", ""))
    if not is_empty(row.get("prompt")):
        prompt = row["prompt"] if isinstance(row["prompt"], list) else as_chat(str(row["prompt"]), "user")
        system = prompt[:1] if prompt[0]["role"] == "system" else []
        row["prompt"] = system + history + prompt[len(system) :]
        if history:
            del row["history"]
    if alpaca and "output" in row and "chosen" not in row:
        answer = paragraphs(row.pop("output"))
        if history and answer.strip():
            row["messages"] = as_chat(row.pop("prompt"), "user") + as_chat(answer, "assistant")
        else:
            row["completion"] = answer


def refuse_doubtful(row: Record, unread: Collection[str]) -> None:
    """Stop at a column that no script would read, but which may hold a part of the question or the label."""
    for name in DOUBTFUL:
        if name not in unread or is_empty(row.get(name)):
            continue
        if name.startswith("image"):
            problem = f"only examples/dpo_vision.py reads `{name}`"
            raise DataError(problem, {f"--drop {name}": "to train on the text alone"})
        raise DataError(f"`{name}` may hold a part of the question or the label", choices_for(row, name))


def choices_for(row: Record, name: str) -> dict[str, str]:
    choices = {}
    if name in ("system", "tools") and (isinstance(row.get("prompt"), str) or is_alpaca(row)):
        choices["--as_chat"] = "to leave it to the chat template"
    if name in ("system", "input", "history") and not isinstance(row[name], list | dict):
        choices[f"--prepend {name}"] = "to put it before the prompt"
        choices[f"--append {name}"] = "to put it after"
    if name == "input" and "instruction" in row and "text" in row:
        choices["--drop text"] = "to read Alpaca's columns"
    if name == "label":
        value = "true" if str(row[name]).lower() in ("true", "false") else "VALUE"
        choices[f"--keep label={value}"] = "to keep only those rows"
    choices[f"--rename {name}=NAME"] = "to keep it for a reward function"
    choices[f"--drop {name}"] = "to leave it out"
    return choices
