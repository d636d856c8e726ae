"""Bring an older run or reward model up to date, and print the command that goes on with the run.

    python tools/upgrade_run.py runs/ppo

No weight is touched. The small files that it replaces are kept: `cp -r runs/ppo/earlier/format-1/. runs/ppo` goes back.
A run of an edited copy goes on with that copy, and so keeps its settings as they are. Once you have made the same edit
in today's script, name that file with --script.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

sys.path.insert(0, str(Path(__file__).parent))  # with `python -m`, this folder is not on the path
from past_runs import old_models, old_settings, resume  # noqa: E402
from past_runs.changes import Changes, as_json, is_needed, write  # noqa: E402
from past_runs.records import FORMAT_VERSION, Problem, Record, format_of, read_record  # noqa: E402
from past_runs.scripts import is_unedited, todays_script  # noqa: E402

LOCKS = ("lock.partial", ".lock")  # those of format 1 and 2


def is_checkpoint(folder: Path) -> bool:
    return re.fullmatch(r"checkpoint-\d+", folder.name) is not None


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir())


def upgrade_models(parts: list[Path], record: Record) -> Changes:
    trained_from = [record["model_name_or_path"]] if record["algorithm"] == "reward_model" else []
    changes: Changes = {}
    for part in parts:
        changes |= old_models.upgrade_reward_model(part, trained_from)
        changes |= old_models.upgrade_adapter(part, record)
    return changes


def upgrade_run(folder: Path, old: Record, script: Path | None) -> tuple[Record, Changes]:
    """The record gets the new flags of the script that is to go on with it.

    args.json comes last, so that the scripts refuse a folder whose upgrade was killed half way.
    """
    record = old_settings.from_format_1(old) if format_of(old) == 1 else old
    if script:
        record = old_settings.with_new_flags(record, script)
    if record == old:
        return record, {}
    if format_of(old) > 1:
        return record, {folder / "args.json": as_json(record)}

    old_settings.use_merged_models(folder, old, record)
    changes: Changes = {}
    if record["algorithm"] == "reward_model" and resume.can_go_on(folder, record):
        changes |= old_models.template_to_train_with(folder, record)
    changes |= upgrade_models([folder, *subfolders(folder)], record)
    save_steps = record["save_steps"] or 1  # without --save_steps, the run's end would remove these checkpoints
    for checkpoint in filter(is_checkpoint, subfolders(folder)):
        changes[checkpoint / "args.json"] = as_json(record | {"finished": False, "save_steps": save_steps})
        changes[checkpoint / "checkpoint.json"] = None
    changes[folder / "args.json"] = as_json(record)
    return record, changes


def upgrade_results(folder: Path, old: Record) -> Changes:
    """Only the final model and adapter, as an older copy must still be able to read the record and the checkpoints."""
    if format_of(old) > 1:
        return {}
    return upgrade_models([folder, folder / "adapter"], old_settings.from_format_1(old))


def how_to_go_on(folder: Path, record: Record, script: Path) -> str:
    command = resume.command(folder, record, script)
    if not record.get("finished"):
        return f"This goes on with the run:\n{command}"
    length = "--total_episodes" if "total_episodes" in record else "--max_steps"
    return f"Its run is finished. To extend it, add a larger {length} to this:\n{command}"


def plan(folder: Path, old: Record, script: Path | None) -> tuple[Changes, str]:
    """The files to change, and what to tell the user."""
    if old.get("finished") and not resume.can_go_on(folder, old):
        _, changes = upgrade_run(folder, old, script=None)
        return changes, "Its run is finished."
    if script or is_unedited(old):
        script = script.absolute() if script else todays_script(old)
        record, changes = upgrade_run(folder, old, script)
        return changes, how_to_go_on(folder, record, script)
    notice = "An edited copy made this run, and goes on with it. To go on with another file, name it with --script."
    advice = how_to_go_on(folder, old, resume.own_script(folder, old))
    return upgrade_results(folder, old), f"{notice}\n{advice}"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    with ExitStack() as held:
        for name in LOCKS:
            if (folder / name).exists():
                try:
                    held.enter_context(filelock.FileLock(folder / name, blocking=False))
                except filelock.Timeout:
                    raise Problem("its run is still going") from None
        yield


def upgrade(folder: Path, script: Path | None) -> None:
    old = read_record(folder)
    version = format_of(old)
    if version > FORMAT_VERSION:
        raise Problem(f"its format, {version}, is newer than this tool")
    if old:
        changes, advice = plan(folder, old, script)
    elif (folder / "config.json").exists() or (folder / "adapter_config.json").exists():
        changes = old_models.upgrade_reward_model(folder, [])
        advice = ""
    else:
        raise Problem("it holds neither a run's args.json nor a model")
    changes = {path: content for path, content in changes.items() if is_needed(path, content)}
    write(folder, changes, keep_in=folder / f"earlier/format-{version}")
    print(f"{folder} is upgraded" if changes else f"{folder} needs no upgrade")
    if advice:
        print(advice)


def run_folder(given: Path) -> Path:
    """A checkpoint or an adapter stands for its run."""
    folder = given.resolve()
    if not folder.is_dir():
        raise Problem("no such folder (for a model on the hub, first `hf download ID --local-dir FOLDER`)")
    is_part = folder.name == "adapter" or is_checkpoint(folder)
    if is_part and (folder.parent / "args.json").exists():
        return folder.parent
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a run's --output_dir, or a reward model's folder")
    parser.add_argument("--script", type=Path, help="today's script, or a copy of it, that is to go on with the run")
    args = parser.parse_args()
    try:
        folder = run_folder(args.folder)
        with claimed(folder):
            upgrade(folder, args.script)
    except KeyError as error:
        sys.exit(f"error: {args.folder} is left as it was: its args.json lacks {error}")
    except (Problem, OSError, ValueError) as error:
        sys.exit(f"error: {args.folder} is left as it was: {error}")


if __name__ == "__main__":
    main()
