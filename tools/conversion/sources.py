"""The rows of a split: which files make it, and which slice of them is meant."""

import functools
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .cells import READ, Record, depth, to_json
from .errors import MAX_CHARACTERS, MAX_DEPTH, DataError, at_row, one_line, too_deep
from .readers import TEXT_FILE, is_parquet, read_file

SHARD_OF = re.compile(r"-\d+-of-.*")  # as in train-00001-of-00003.parquet
SHARD_NUMBER = re.compile(r"(?:\b|(?<=_))\d+(?=[-_.])")  # as in train_1.jsonl


@dataclass(frozen=True)
class Source:
    """A file, a folder or a hub id, with the split as `datasets` writes it: train, train[:10%] or train+test."""

    name: str
    config: str | None
    split: str
    limit: int | None = None

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        """Each row's number, from 1, and its cells under lower-case names."""
        number = 0
        for number, row in enumerate(itertools.islice(self.read(), self.limit or None), 1):
            with at_row(number):
                record = as_record(row)
            yield number, record
        if not number:
            raise DataError("there are no rows")

    def words(self) -> str:
        """This source on the command line of convert_data.py."""
        words = [self.name]
        if not Path(self.name).is_file() or "[" in self.split:
            words += ["--split", self.split]
        if self.config:
            words += ["--config", self.config]
        return shlex.join(words)

    def read(self) -> Iterator[object]:
        try:
            for part in self.split.split("+"):
                yield from self.read_slice(part.strip())
        except DataError:
            raise
        except UnicodeDecodeError as error:
            raise DataError(f"{error}: save it as UTF-8 text, or from a spreadsheet as CSV UTF-8") from None
        except Exception as error:  # the disk, the hub, gzip and Arrow each have errors of their own
            raise DataError(one_line(error)) from None

    def read_slice(self, part: str) -> Iterable[object]:
        split, bracket, _ = part.partition("[")
        if not bracket:
            return self.read_split(split)
        import datasets

        rows = self.read_split(split)
        count = len(rows) if isinstance(rows, datasets.Dataset) else sum(1 for _ in rows)
        [span] = datasets.ReadInstruction.from_spec(part).to_absolute({split: count})
        if isinstance(rows, datasets.Dataset):
            return rows.select(range(count)[span.from_ : span.to])
        return itertools.islice(self.read_split(split), span.from_, span.to)

    def read_split(self, split: str) -> Iterable[object]:
        path = Path(self.name)
        if path.is_file() or TEXT_FILE.search(self.name) or is_parquet(self.name):
            return read_file(self.name, split)
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return read_saved(path, split)
        files = self.find_files(split)
        if path.is_dir():
            check_shards(files, split)
        # The hub's Parquet files are left to `datasets`, which keeps them in its cache.
        if files and all(TEXT_FILE.search(file) or (path.is_dir() and is_parquet(file)) for file in files):
            return itertools.chain.from_iterable(read_file(file, split) for file in files)
        import datasets

        return datasets.load_dataset(self.name, self.config, split=split)

    def find_files(self, split: str) -> list[str]:
        """A folder's files whose names start with the split's. With none, or with a config, `datasets` picks."""
        files = sorted(str(file) for file in Path(self.name).glob(f"{split}*") if file.is_file())
        if files and not self.config:
            return files
        import datasets

        files_by_split = datasets.load_dataset_builder(self.name, self.config).config.data_files or {}
        return list(files_by_split.get(split, []))


@functools.cache
def columns_of(source: Source) -> set[str]:
    """Those that any row has. This takes one more pass over the data."""
    return {name for _, record in source for name in record}


def read_saved(folder: Path, split: str) -> Iterable[object]:
    """A folder that `save_to_disk` wrote. If it holds one split alone, then it is taken whole, as a file is."""
    import datasets

    saved = datasets.load_from_disk(folder).with_format(None)
    if isinstance(saved, datasets.Dataset):
        return saved
    if split not in saved:
        raise DataError(f"there is no split `{split}`, only {list(saved)}")
    return saved[split]


def check_shards(files: list[str], split: str) -> None:
    """Files are joined only if their names differ in nothing but numbers, and no number is missing."""
    names = [Path(file).name for file in files]
    patterns = {SHARD_NUMBER.sub("#", SHARD_OF.sub("-of-", name)) for name in names}
    totals = [int(total) for name in names for total in re.findall(r"-of-(\d+)", name)]
    complete = all(total and len(files) % total == 0 for total in totals)
    numbers = [[int(number) for number in SHARD_NUMBER.findall(SHARD_OF.sub("", name))] for name in names]
    for place in zip(*numbers, strict=False):
        if max(place) - min(place) >= len(set(place)):
            complete = False
    if len(patterns) > 1 or not complete:
        raise DataError(f"give one file, or all shards: {split} could be {files}")


def as_record(row: object) -> Record:
    if not isinstance(row, dict):
        raise DataError('it does not name its columns, as {"prompt": "..."} does')
    if depth(row) > MAX_DEPTH:
        raise too_deep()
    size = len(to_json(row))
    if size > MAX_CHARACTERS:
        raise DataError(f"it has {size:,} characters, and the limit is {MAX_CHARACTERS:,}: split it, or take it out")
    record: Record = {}
    for given_name, cell in row.items():
        name = given_name.strip().lower()
        if name in READ and name in record and record[name] != cell:
            raise DataError(f"two columns have the name `{name}`: take one out")
        record[name] = cell
    return record


def file_stem(name: str, config: str | None, split: str | None) -> str:
    """A name for the file that holds a source's converted rows."""
    stem = re.sub(r"(?i)\.(jsonl?|[ct]sv|parquet)(\.gz)?$", "", Path(os.path.abspath(name)).name)
    words = "-".join(word for word in (stem, config, split) if word)
    return re.sub(r"[^\w.-]+", "_", words).strip("_")
