"""Write a folder from which a run can be run again: its own script and files, and a run.sh with all its flags.

    python tools/rerun.py runs/grpo --out again
    python tools/rerun.py wandb:ENTITY/PROJECT/RUN_ID --out again
    bash again/run.sh --seed 2

This runs nothing of the run's. It says what is lacking, and what differs from the machine that made the run.
A wandb group gets a folder for each run, and a run.sh that goes through them.
"""

import argparse
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

TOOLS = Path(__file__).parent
sys.path.insert(0, str(TOOLS))  # with `python -m`, this folder is not on the path
from past_runs import gaps, launch  # noqa: E402
from past_runs.code import gather  # noqa: E402
from past_runs.records import Problem  # noqa: E402
from past_runs.scripts import read_flags, writes_format_1  # noqa: E402
from past_runs.sources import PastRun, fetch  # noqa: E402

TOOLS_OF_A_SCRIPT = ("convert_data.py", "conversion/*.py", "upload.py")  # it looks for them beside itself


@dataclass
class Rerun:
    run: PastRun
    folder: str  # its name below --out, if it is one of a group
    files: dict[str, bytes]  # the author's code
    run_sh: str
    lacking: list[str]
    differences: list[str]


def made_earlier(inputs: dict[str, str], earlier: list[Rerun]) -> dict[str, str]:
    """The inputs that were the output of an earlier run of the group, as paths into its rerun, for the shell."""
    remade = {}
    for name, path in inputs.items():
        for rerun in earlier:
            output = os.path.normpath(rerun.run.record["output_dir"])
            given = Path(os.path.normpath(path))
            if given.is_relative_to(output):
                remade[name] = f'"$here"/../{rerun.folder}/{launch.output_of(rerun.run.record)}'
                for part in given.relative_to(output).parts:  # such as a checkpoint
                    remade[name] += f"/{shlex.quote(part)}"
    return remade


def plan(run: PastRun, args: argparse.Namespace, earlier: list[Rerun]) -> Rerun:
    code = gather(run, args.script)
    flags = read_flags(code.script, code.files[code.script])
    if writes_format_1(flags):
        raise Problem(f"{code.script} is older than the upgraded record: give today's script as --script")
    layout = launch.same_batch(run.record, args.num_processes, max(1, torch.cuda.device_count()))
    inputs = launch.inputs_of(run.record, flags)
    remade = made_earlier(inputs, earlier)
    others = {name: path for name, path in inputs.items() if name not in remade}

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    differences = code.differences + gaps.different_inputs(run.record, others)
    differences += gaps.different_setup(run.record, flags, layout, device)
    lacking = code.lacking + gaps.lacking_inputs(run.record, others)
    folder = f"{len(earlier) + 1}-" + re.sub(r"\W", "_", Path(code.script).stem)
    run_sh = launch.run_sh(run.record, flags, code, layout, remade)
    return Rerun(run, folder, code.files, run_sh, lacking, differences)


def write(rerun: Rerun, folder: Path) -> None:
    """The tools are this installation's, and never the author's."""
    files = rerun.files | {"run.sh": os.fsencode(rerun.run_sh)}
    for pattern in TOOLS_OF_A_SCRIPT:
        for path in TOOLS.glob(pattern):
            files[f"tools/{path.relative_to(TOOLS)}"] = path.read_bytes()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def printable(text: str) -> str:
    """A stranger's text must not steer the terminal, or pass for a line of ours."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def describe(rerun: Rerun, folder: Path) -> None:
    lines = [f"{folder}/run.sh repeats {rerun.run.source}"]
    lines += [f"  lacks: {note}" for note in rerun.lacking]
    lines += [f"  differs: {note}" for note in rerun.differences]
    lines += [f"  read first: {folder / name}" for name in rerun.files]
    for line in lines:
        print(printable(line))


def main(args: argparse.Namespace) -> None:
    if args.num_processes is not None and args.num_processes < 1:
        raise Problem("--num_processes must be above 0")
    if args.out.exists() and any(args.out.iterdir()):
        raise Problem(f"--out {args.out} is in use: pick another")
    runs = fetch(args.source)
    if args.script and len({run.record["script_sha256"] for run in runs}) > 1:
        raise Problem("--script is one file, and the group's runs had several: give each run's id in turn")
    reruns: list[Rerun] = []
    for run in runs:
        reruns.append(plan(run, args, reruns))

    for rerun in reruns:
        folder = args.out / rerun.folder if len(reruns) > 1 else args.out
        write(rerun, folder)
        describe(rerun, folder)
    if len(reruns) > 1:
        (args.out / "run.sh").write_text(launch.group_sh([rerun.folder for rerun in reruns]))
    print(
        "Nothing has been run. Those files are their author's code, and can do whatever you can. Read them, and then:"
    )
    print(shlex.join(["bash", str(args.out / "run.sh")]))


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="a run's --output_dir, or wandb:ENTITY/PROJECT/ and a run's id or a group")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write, which must be new or empty")
    parser.add_argument("--num_processes", type=int, help="the processes to train on, if not one for each GPU here")
    parser.add_argument("--script", type=Path, help="the script, if the run does not hold it")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_args()
    try:
        main(arguments)
    except (Problem, OSError, ValueError) as error:
        sys.exit(printable(f"error: {arguments.source}: {error}"))
