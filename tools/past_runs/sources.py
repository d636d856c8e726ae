"""Fetches the runs that rerun.py is given: a folder, or a run or a group on wandb."""

import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from .records import FORMAT_VERSION, Problem, Record, format_of, read_record

if TYPE_CHECKING:
    import wandb.apis.public

RECORDED = {  # what a rerun needs of the record, besides the script's own flags
    "command": str,
    "script_sha256": str,
    "output_dir": str,
    "seed": int,
    "world_size": int,
    "per_device_train_batch_size": int,
    "gradient_accumulation_steps": int,
}
TABLES = ("versions", "commits", "functions")  # from a name to a text. Older runs lack the last two.


@dataclass
class PastRun:
    """All of it may come from a stranger."""

    source: str  # as the report takes it
    record: Record
    files: dict[str, bytes]  # its Python files, by their paths in the run


def fetch(source: str) -> list[PastRun]:
    if source.startswith("wandb:"):
        return from_wandb(source.removeprefix("wandb:"))
    if not Path(source).is_dir():
        raise Problem("it is neither a folder nor wandb:ENTITY/PROJECT/ with a run's id or a group")
    return [from_folder(Path(source))]


def check_record(record: Record) -> None:
    if "script_sha256" not in record:
        raise Problem("it is not a run of one of the scripts, or of a copy")
    if format_of(record) != FORMAT_VERSION:
        raise Problem(f"it has format {format_of(record)!r}, and this tool takes runs of format {FORMAT_VERSION}")
    for name, kind in RECORDED.items():
        if type(record.get(name)) is not kind:
            raise Problem(f"it records no valid {name}")
    for name in TABLES:
        table = record.get(name, {})
        if not isinstance(table, dict) or not all(isinstance(text, str) for text in table.values()):
            raise Problem(f"it records no valid {name}")
    if record.get("zero_stage") not in (None, 0, 1, 2, 3):
        raise Problem("it records no valid zero_stage")


def from_folder(folder: Path) -> PastRun:
    record = read_record(folder)
    if not record:
        raise Problem("it has no args.json: give the --output_dir of one run")
    check_record(record)
    files = {}
    for pattern in ("*.py", "functions/*/*.py", "earlier/*.py"):
        for path in folder.glob(pattern):
            if path.is_file() and path.resolve().is_relative_to(folder.resolve()):  # and no link to a file of ours
                files[path.relative_to(folder).as_posix()] = path.read_bytes()
    return PastRun(str(folder), record, files)


def from_wandb(path: str) -> list[PastRun]:
    """One run, or a group's finished runs from the oldest on."""
    import wandb

    parts = path.split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise Problem("write wandb:ENTITY/PROJECT/ and then a run's id or a group")
    project = "/".join(parts[:2])
    try:
        api = wandb.Api()
        group = list(api.runs(project, filters={"group": parts[2]}, lazy=False))
        if not group:
            return [download(project, api.run(path))]
        runs = []
        for run in group:
            try:
                if run.state != "finished":
                    raise Problem(f"it is {run.state}")
                runs.append(download(project, run))
            except Problem as problem:
                print(f"left out {run.id!r}: {problem}")
    except (wandb.Error, ValueError) as error:
        raise Problem(str(error)) from None
    if not runs:
        raise Problem("the group has no finished run of the scripts")
    return runs


def download(project: str, run: "wandb.apis.public.Run") -> PastRun:
    check_record(run.config)
    files = {}
    with tempfile.TemporaryDirectory() as scratch:
        for file in run.files(pattern="%.py"):
            path = PurePosixPath(file.name)
            if path.is_absolute() or ".." in path.parts:
                continue
            file.download(scratch, replace=True).close()
            files[file.name] = Path(scratch, path).read_bytes()
    return PastRun(f"wandb:{project}/{run.id}", run.config, files)
