"""Which script goes on with a run, and with what command."""

import shlex
from pathlib import Path

from .records import Problem, Record, format_of, precision_of, sha256, started_as
from .scripts import flags_in, writes_format_1


def can_go_on(folder: Path, record: Record) -> bool:
    """From a checkpoint. A finished run can only be extended, and only at a constant learning rate."""
    if record.get("finished") and record["lr_scheduler_type"] != "constant":
        return False
    return any(folder.glob("checkpoint-*"))


def own_script(folder: Path, record: Record) -> Path:
    """The edited copy that made the run: where it was, as tools/ may be beside it, or else in the run's folder."""
    for path in (Path(started_as(record)), *sorted(folder.glob("*.py"))):
        if path.is_file() and sha256(path.read_bytes()) == record["script_sha256"]:
            return path.absolute()
    name = started_as(record).name
    raise Problem(f"an edited {name} made it, and that text is gone: give --script the file that is to go on with it")


def command(folder: Path, record: Record, script: Path) -> str:
    """Names every setting that is not the script's default."""
    flags = flags_in(script)
    if writes_format_1(flags) and format_of(record) > 1:
        raise Problem(f"{script} cannot read an upgraded run: give --script today's script, with the same edit")
    settings = record | {"output_dir": str(folder), "resume": True}
    words = [str(script)]
    for name, flag in flags.items():
        if name in settings and settings[name] != flag.default:
            words += flag.words(settings[name])

    options = []
    if record["zero_stage"] is not None:
        options += ["--use_deepspeed", "--zero_stage", str(record["zero_stage"])]
    precision = precision_of(record)
    if precision != "no" and not record.get(precision):  # it came from the launcher, and not from --bf16 or --fp16
        options += ["--mixed_precision", precision]
    if record["world_size"] == 1 and not options:
        return shlex.join(["python", *words])
    return shlex.join(["accelerate", "launch", "--num_processes", str(record["world_size"]), *options, *words])
