"""The rows of one file. Arrow's readers are not used for text, as they turn "007" or "NA" into other types."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import fsspec

from .cells import READ
from .errors import DataError, at_row
from .messages import is_turn_pair

TEXT_FILE = re.compile(r"(?i)\.(jsonl?|[ct]sv)(\.gz)?$")
TABLE_FILE = re.compile(r"(?i)sv(\.gz)?$")


def is_parquet(name: str) -> bool:
    return Path(name).suffix.lower() == ".parquet"


def read_file(name: str, split: str) -> Iterator[object]:
    if is_parquet(name):
        yield from read_parquet(name)
        return
    with fsspec.open(name, "rt", compression="infer", encoding="utf-8-sig") as file:
        first = next((line for line in file if line.strip()), "")
        if not first:
            return
        lines = itertools.chain([first], file)
        if TABLE_FILE.search(name):
            delimiter = max("\x1f,;\t", key=first.count)  # a table of one column gets the first, which no text holds
            yield from read_table(lines, delimiter)
        elif first.lstrip().startswith("[") or is_start_of_object(first):
            yield from unwrap(read_documents("".join(lines)), split)
        else:
            yield from unwrap(read_lines(lines), split)


def read_parquet(name: str) -> Iterator[object]:
    import datasets
    import pyarrow.parquet

    with open(name, "rb") as file:
        table = pyarrow.parquet.ParquetFile(file)
        features = datasets.Features.from_arrow_schema(table.schema_arrow)  # which may say that a column holds JSON
        for batch in table.iter_batches(batch_size=100):
            for row in batch.to_pylist():
                yield features.decode_example(row)


def read_table(lines: Iterable[str], delimiter: str) -> Iterator[object]:
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    header: list[str] = []
    start = 1  # the line on which the next row starts
    try:
        for cells in reader:
            if not "".join(cells).strip():
                continue
            if not header:
                header = read_header(cells)
            elif fits(cells, len(header), delimiter):
                yield dict(itertools.zip_longest(header, cells[: len(header)]))
            else:
                raise csv.Error
            start = reader.line_num + 1
    except csv.Error:
        problem = f"line {start} does not fit the header {header}: quote cells, and leave no title above the header"
        raise DataError(problem) from None


def read_header(cells: list[str]) -> list[str]:
    header = [name.strip().lower() for name in cells]
    if any(header.count(name) > 1 for name in header if name):
        raise DataError(f"the header names a column twice: {header}")
    return header


def fits(cells: list[str], width: int, delimiter: str) -> bool:
    """A row does not fit if it has too many cells, or is several rows of a TSV file that a stray quote has joined."""
    if any(cells[width:]):
        return False
    lines = "\t".join(cells).split("\n")
    if delimiter != "\t" or len(lines) == 1:
        return True
    return any(line.count("\t") != width - 1 for line in lines)


def is_start_of_object(line: str) -> bool:
    """Whether a JSON object starts on this line and goes on in the next, as when it is written with indents."""
    return line.lstrip().startswith("{") and line.rstrip().endswith(("{", "[", ","))


def read_lines(lines: Iterable[str]) -> Iterator[object]:
    filled = (line for line in lines if line.strip())
    for number, line in enumerate(filled, 1):
        try:
            with at_row(number):
                row = json.loads(line)
        except ValueError as error:
            raise DataError(f"row {number} is not JSON: {error}") from None
        yield row


def read_documents(text: str) -> Iterator[object]:
    """The items of a JSON array, or objects that take several lines each."""
    decoder = json.JSONDecoder()
    space = re.compile(r"\s*")
    text = text.strip()
    position = 0
    while position < len(text):
        try:
            document, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise DataError(f"it is not JSON: {error}") from None
        gap = space.match(text, position)
        assert gap is not None
        position = gap.end()
        if isinstance(document, list):
            yield from document
        else:
            yield document


def unwrap(rows: Iterator[object], split: str) -> Iterator[object]:
    """A file may be one object around its rows, such as {"version": 3, "data": [...]}."""
    head = list(itertools.islice(rows, 2))
    wrapper = head[0] if len(head) == 1 and isinstance(head[0], dict) else {}
    lists = [name for name, cell in wrapper.items() if holds_rows(cell)]
    is_a_row = any(name.strip().lower() in READ for name in wrapper)
    if is_a_row or not lists:
        yield from itertools.chain(head, rows)
    elif split in lists:
        yield from wrapper[split]
    elif len(lists) == 1 and lists[0] not in ("train", "validation", "test"):
        yield from wrapper[lists[0]]
    else:
        choices = {f"--split {name}": "for those rows" for name in lists}
        raise DataError(f"it holds no rows named `{split}`, only {lists}", choices)


def holds_rows(cell: object) -> bool:
    """Whether this is a list of objects that are not the messages of one chat."""
    if not isinstance(cell, list) or not cell or not all(isinstance(item, dict) for item in cell):
        return False
    return not ({"role", "from"} & set(cell[0]) or is_turn_pair(cell[0]))
