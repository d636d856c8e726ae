"""Answer a script: write its data as plain rows, and give token ids to the rows that it lists (docs/data.md)."""

import dataclasses
import filecmp
import functools
import hashlib
import itertools
import json
import os
import shlex
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from . import layouts, tokens
from .cells import Record, as_chat, is_empty, parse, to_line
from .columns import ANSWERS, convert_row, name_columns, refuse_doubtful
from .errors import DataError, at_row, one_line
from .flags import Flags
from .layouts import Sample, Skip
from .sources import Source, file_stem
from .templates import Encoder

FORMAT = 1
ROWS_PER_WORKER = 20_000  # fewer are tokenized before a further process would have started
READERS = {
    "prompt": layouts.read_prompt,
    "example": layouts.read_example_or_text,
    "pair": layouts.read_pair,
    "scored_example": layouts.read_example,
    "scored_pair": layouts.read_pair,
}


@dataclass
class Request:
    """docs/data.md says what each field means."""

    name: str
    split: str
    folder: str
    kind: str
    max_prompt_length: int
    max_length: int
    has_template: bool
    config: str | None = None
    limit: int | None = None
    columns: list[str] = field(default_factory=list)
    for_functions: bool = False
    tokenizer: str = ""
    stop_ids: list[int] = field(default_factory=list)
    tokenize: list[int] = field(default_factory=list)

    @property
    def source(self) -> Source:
        return Source(self.name, self.config, self.split, self.limit)

    @property
    def encoder(self) -> Encoder:
        return load_encoder(self.tokenizer, tuple(self.stop_ids))

    @property
    def own_columns(self) -> list[str]:
        """Those that the script or its reward functions read."""
        if self.for_functions:
            return [*self.columns, "label"]
        return self.columns


@functools.cache
def load_encoder(folder: str, stop_ids: tuple[int, ...]) -> Encoder:
    """Once in each process, and only if a row needs ids."""
    return Encoder(folder, list(stop_ids))


def parse_request(text: str) -> Request:
    try:
        given = json.loads(text)
        if given["format"] != FORMAT:
            sys.exit(f"error: the script asks in format {given['format']}, and this tool knows {FORMAT}: upgrade it")
        names = [each.name for each in dataclasses.fields(Request)]
        request = Request(**{name: given[name] for name in names if name in given})
    except (ValueError, KeyError, TypeError) as error:
        sys.exit(f"error: --request reads a JSON object as docs/data.md describes it: {one_line(error)}")
    if request.kind not in READERS:
        sys.exit(f"error: the request's `kind` is {request.kind!r}, and not one of {list(READERS)}")
    return request


def read_as_it_is(request: Request, given: Record) -> tuple[Sample, Record]:
    """What a row in a common layout means, and the row to write."""
    record = layouts.with_trl_names(given, request.has_template)
    if "label" in request.columns and "rejected" in record and "completion" not in record:
        raise DataError("a `label` needs one `completion` in a row, and not a pair")
    unread = dict(record)
    sample = READERS[request.kind](unread)
    refuse_doubtful(given, set(unread) - set(request.own_columns))
    if request.kind == "prompt":  # reward functions get every column as it was given
        return sample, record | {"prompt": sample.prompt}
    for name in ANSWERS & set(unread):
        if "completion" in record and "completion" not in unread and record[name] == record["completion"]:
            del unread[name]  # it was read under that name
    row = plain_columns(sample)
    return sample, row | {name: cell for name, cell in unread.items() if name not in row}


def read_row(request: Request, given: Record) -> tuple[Sample, Record]:
    """Only a row that cannot be read as it is gets rewritten."""
    try:
        return read_as_it_is(request, given)
    except DataError:
        flags = Flags(leave=request.own_columns)
    row = convert_row(flags, name_columns(flags, given), request.source)
    if request.kind == "prompt" and {"chosen", "rejected"} <= set(row):
        if not {"prompt", "messages", "instruction"} & set(row):  # it lies inside the answers
            row["prompt"], _, _ = layouts.pop_pair(dict(row))
    return read_as_it_is(request, row)


def plain_columns(sample: Sample) -> Record:
    """TRL's columns for a prompt with its answers."""
    row: Record
    if not sample.answers:
        row = {"text": sample.prompt}
    elif len(sample.answers) == 2:
        row = {"prompt": sample.prompt, "chosen": sample.answers[0], "rejected": sample.answers[1]}
    elif isinstance(sample.prompt, list) and all(message["role"] == "system" for message in sample.prompt):
        row = {"messages": sample.prompt + as_chat(sample.answers[0], "assistant")}
    else:
        row = {"prompt": sample.prompt, "completion": sample.answers[0]}
    options = dict(sample.options)
    if "tools" in options:
        row["tools"] = options.pop("tools")
    if options:
        row["chat_template_kwargs"] = options
    return row


def tokenize(request: Request, sample: Sample) -> Record:
    limits = tokens.Limits(request.max_prompt_length, request.max_length)
    if request.kind == "prompt":
        row = tokens.tokenize_prompt(request.encoder, limits, sample)
        return {"prompt": row.prompt, "truncated": row.truncated}
    encode_chat = tokens.encode_whole if request.kind.startswith("scored") else tokens.encode_turns
    return vars(tokens.tokenize_answers(request.encoder, limits, sample, encode_chat))


def answer_row(request: Request, given: Record, wants_ids: bool) -> Record:
    if not is_empty(given.get("skipped_for")):
        return {"skipped_for": given["skipped_for"]}
    if not is_empty(given.get("tokenized")):
        return given | {"tokenized": parse(given["tokenized"])}
    given = {name: cell for name, cell in given.items() if name not in ("skipped_for", "tokenized")}  # empty cells
    try:
        sample, row = read_row(request, given)
        if wants_ids:
            row["tokenized"] = tokenize(request, sample)
    except Skip as reason:
        return {"skipped_for": str(reason)}
    return row


def answer_line(request: Request, job: tuple[int, Record, bool]) -> bytes:
    number, given, wants_ids = job
    try:
        with at_row(number):
            return to_line(answer_row(request, given, wants_ids))
    except DataError as error:
        if not request.has_template:
            error.choices.pop("--as_chat", None)
        leave = "label" in given and "label" in request.own_columns
        raise with_command(request, error, " --leave label" if leave else "") from None


def answer_lines(request: Request) -> Iterator[bytes]:
    listed = set(request.tokenize)
    jobs = ((number, given, number in listed) for number, given in request.source)
    answer = functools.partial(answer_line, dataclasses.replace(request, tokenize=[]))
    workers = min(os.cpu_count() or 1, len(listed) // ROWS_PER_WORKER)
    if workers < 2:
        yield from map(answer, jobs)
        return
    with ProcessPoolExecutor(workers) as pool:
        while True:
            batch = list(itertools.islice(jobs, 1000 * workers))  # or the pool would read every row into memory
            if not batch:
                return
            yield from pool.map(answer, batch, chunksize=100)


def with_command(request: Request, error: DataError, flags: str = "") -> DataError:
    """A refusal that leaves a choice says how to make it."""
    if not error.choices:
        return error
    program = shlex.quote(str(Path(__file__).parent.with_name("convert_data.py")))
    command = f"python {program} {request.source.words()}{flags}"
    return DataError(f"{error.problem}. To convert the data, run `{command}` with {error.list_choices()}")


def write_rows(request: Request) -> Path:
    """The file is named by its content, so a script's cache of it can never be stale."""
    folder = Path(request.folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{uuid.uuid4().hex}.partial"  # other machines may be writing the same rows here
    digest = hashlib.sha256()
    try:
        with open(partial, "wb") as file:
            for line in answer_lines(request):
                digest.update(line)
                file.write(line)
        path = folder / f"{file_stem(request.name, None, None)}-{digest.hexdigest()[:16]}.jsonl"
        if not path.exists() or not filecmp.cmp(partial, path, shallow=False):
            os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def main(text: str) -> None:
    request = parse_request(text)
    try:
        print(write_rows(request))
    except DataError as error:
        sys.exit(f"error: {request.name}: {with_command(request, error).problem}")
    except OSError as error:
        sys.exit(f"error: converting {request.name} into {request.folder}: {one_line(error)}")
