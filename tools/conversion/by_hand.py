"""Convert a dataset as a user's command asks, for whichever script is to read it."""

import filecmp
import itertools
import shlex
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from .cells import CHATS, Record, is_empty, to_line
from .columns import convert_row, name_columns, named_columns, refuse_doubtful
from .errors import DataError, at_row, one_line
from .flags import Flags
from .layouts import Skip, is_alpaca, unknown_columns
from .sources import Source, file_stem


def select(flags: Flags, row: Record) -> None:
    """--keep, and the label of unpaired preferences: a boolean beside an answer."""
    for name, value in flags.keep.items():
        if str(row.pop(name, "")).strip().lower() != value:
            raise Skip(f"`{name}` is not {value}")
    label = str(row.get("label")).lower()
    unpaired = "chosen" not in row and {"completion", "messages", "output"} & set(row)
    if label in ("true", "false") and unpaired and "label" not in flags.leave:
        del row["label"]
        if label == "false":
            raise Skip("labelled false")


def check(flags: Flags, row: Record) -> None:
    """Stop where every script would."""
    if not {"prompt", "messages", "text", "instruction", "chosen"} & set(row):
        choices = {"--rename COLUMN=prompt": "if a column holds it", "--rename COLUMN=text": "to train on whole texts"}
        raise unknown_columns(row, "`prompt`, `messages` or `text`", choices)
    if "prompt" not in row and not is_empty(row.get("messages")) and not isinstance(row["messages"], list):
        raise DataError("`messages` holds no list", {"--rename messages=text": "to train on it as it is"})
    chats = [row[name] for name in CHATS if name != "history" and isinstance(row.get(name), list) and row[name]]
    read = set(flags.leave)
    if is_alpaca(row):
        read |= {"system", "tools", "input"}
    if chats:
        read |= {"system", "tools"}
        first = chats[0][0]
        if first["role"] == "system" and first["content"] != row.get("system"):
            read.remove("system")
    refuse_doubtful(row, set(row) - read)


def convert(flags: Flags, source: Source, path: Path) -> Counter[str]:
    """Write the rows to `path`, and count them by what became of them."""
    for name in [*flags.prepend, *flags.append, *flags.keep]:
        if name not in named_columns(flags, source):
            raise DataError(f"there is no column `{name}`, only {sorted(named_columns(flags, source))}")
    counts: Counter[str] = Counter()
    with open(path, "wb") as file:
        for number, given in source:
            try:
                with at_row(number):
                    row = name_columns(flags, given)
                    select(flags, row)
                    row = convert_row(flags, row, source)
                    if "tokenized" not in row and "skipped_for" not in row:
                        check(flags, row)
                    file.write(to_line(row))
            except Skip as reason:
                counts[f"left out ({reason})"] += 1
                continue
            counts["unchanged" if row == given else "converted"] += 1
    return counts


def is_free(path: Path, written: Path) -> bool:
    """Whether writing to a file would lose nothing: it is new, or holds these very rows."""
    return not path.exists() or filecmp.cmp(path, written, shallow=False)


def check_out(name: str, out: Path) -> None:
    source = Path(name)
    if out.exists() and any(out.samefile(path) for path in (source, *source.rglob("*")) if path.exists()):
        sys.exit(f"error: --out {out} is the input: name another file")
    if out.suffix != ".jsonl" or out.is_dir():
        sys.exit(f"error: --out {out} must be a .jsonl file")


def free_name(stem: str, written: Path) -> Path:
    """Another dataset may have the same name."""
    path = Path("converted", f"{stem}.jsonl")
    numbers = itertools.count(2)
    while not is_free(path, written):
        path = Path("converted", f"{stem}-{next(numbers)}.jsonl")
    return path


def main(name: str, config: str | None, split: str | None, out: Path | None, flags: Flags) -> None:
    if out:
        check_out(name, out)
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, "rows.jsonl")
        try:
            counts = convert(flags, Source(name, config, split or "train"), written)
            summary = ", ".join(f"{count} {what}" for what, count in counts.most_common())
            if not written.stat().st_size:
                raise DataError(f"no row is left: {summary}")
            out = out or free_name(file_stem(name, config, split), written)
            if not is_free(out, written):
                sys.exit(f"error: --out {out} exists and holds something else: remove it, or name another file")
            if not out.exists():
                out.parent.mkdir(parents=True, exist_ok=True)
                partial = out.with_name(f"{out.name}.partial")
                shutil.move(written, partial)
                partial.rename(out)
        except DataError as error:
            advice = f": add {error.list_choices()}" if error.choices else ""
            sys.exit(f"error: {name}: {error.problem}{advice}")
        except OSError as error:
            sys.exit(f"error: writing the rows of {name}: {one_line(error)}")
    print(f"{name}: {summary}")
    instead = ", with no flag for a split or a config" if split or config else ""
    print(f"pass --dataset_name {shlex.quote(str(out))} (or that file as --eval_dataset_name){instead}")
