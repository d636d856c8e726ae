"""Writes run.sh. Every text from the run's record goes through shlex.quote, and none goes into a comment."""

import os
import shlex
from dataclasses import dataclass

from .code import FUNCTION_FLAGS, Code, parse_functions
from .records import Problem, Record, precision_of
from .scripts import Flag

NOT_CARRIED_OVER = {
    "resume": False,
    "report_to": "none",
    "run_name": None,
    "push_to_hub": False,
    "hub_model_id": None,
}
INPUT_ENDINGS = ("_path", "dataset_name")  # of the flags that name a model, a template or data

RUN_SH = """\
#!/usr/bin/env bash
# Written by rerun.py. The Python files beside it are their author's code: read them before you run this.
# Further flags are passed on, and replace those below: bash run.sh --seed 2
set -e
here=$(cd -- "$(dirname -- "$0")" && pwd)

{reward_fn}
seed=
previous=
for word in "$@"; do
  if [[ $previous == --seed ]]; then seed=$word; fi  # each seed has its own output folder
  if [[ $word == --seed=* ]]; then seed=${{word#--seed=}}; fi
  if [[ $word == --reward[_-]fn* ]]; then reward_fn=(); fi  # a script takes this flag only once
  previous=$word
done

exec {command}
"""
GROUP_SH = """\
#!/usr/bin/env bash
# Written by rerun.py. It runs a group's runs in the order in which they began, and passes further flags to each.
set -e
here=$(cd -- "$(dirname -- "$0")" && pwd)

{lines}
"""


@dataclass
class Layout:
    """How an optimizer step's batch is dealt out. The fields are flags of the scripts."""

    world_size: int
    per_device_train_batch_size: int
    gradient_accumulation_steps: int


def same_batch(record: Record, asked: int | None, num_devices: int) -> Layout:
    """On the processes asked for, or else on as many devices as share it evenly. The micro-batch never grows."""
    micro_batch = record["per_device_train_batch_size"]
    factors = (micro_batch, record["gradient_accumulation_steps"], record["world_size"])
    if not all(0 < factor < 1_000_000 for factor in factors):
        raise Problem("it records no valid batch size")
    total = factors[0] * factors[1] * factors[2]
    if asked and total % asked:
        raise Problem(f"--num_processes {asked} must divide the {total} rows of an optimizer step")
    world_size = asked or largest_divisor(total, num_devices)
    share = total // world_size
    micro_batch = largest_divisor(share, micro_batch)
    return Layout(world_size, micro_batch, share // micro_batch)


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def inputs_of(record: Record, flags: dict[str, Flag]) -> dict[str, str]:
    """The models, templates and data that the run was given, by their flags."""
    names = [name for name in flags if name.endswith(INPUT_ENDINGS)]
    return {name: record[name] for name in names if record.get(name) and isinstance(record[name], str)}


def is_local(record: Record, name: str) -> bool:
    """Whether the input of this flag is here. A folder that is named like the run's hub model is not that model."""
    return os.path.exists(record[name]) and name not in record.get("commits", {})


def output_of(record: Record) -> str:
    """The output folder below run.sh's, for the shell."""
    return f'runs/seed-"${{seed:-{record["seed"]:d}}}"'


def launcher(record: Record, layout: Layout) -> str:
    if layout.world_size == 1:
        return "python"
    stage = record.get("zero_stage")
    engine = "--multi_gpu" if stage is None else f"--use_deepspeed --zero_stage {int(stage)}"
    options = f"--num_processes {layout.world_size} --num_machines 1 --main_process_port 0 --dynamo_backend no"
    return f"accelerate launch {engine} {options} --mixed_precision {precision_of(record)}"


def new_settings(record: Record, flags: dict[str, Flag], layout: Layout) -> Record:
    settings = record | NOT_CARRIED_OVER | vars(layout)
    precision = precision_of(record)  # it may have come from the author's launcher
    settings["bf16"] = precision == "bf16"
    settings["fp16"] = precision == "fp16"
    commit = record.get("commits", {}).get("model_name_or_path")
    if commit:
        settings["model_revision"] = commit
    for name, path in inputs_of(record, flags).items():
        if is_local(record, name):
            settings[name] = os.path.abspath(path)  # so that run.sh works from any folder
    return settings


def functions_for_shell(spec: str, code: Code) -> str:
    parts = []
    for source, names in parse_functions(spec):
        if source in code.places:
            parts.append('"$here"/' + shlex.quote(f"{code.places[source]}:{names}"))
        else:
            parts.append(shlex.quote(f"{source}:{names}"))
    return ",".join(parts)


def run_sh(record: Record, flags: dict[str, Flag], code: Code, layout: Layout, remade: dict[str, str]) -> str:
    """`remade` has, by flag and for the shell, the inputs that an earlier run of the group makes."""
    settings = new_settings(record, flags, layout)
    lines = {name: shlex.join(flag.words(settings[name])) for name, flag in flags.items() if name in settings}
    lines["output_dir"] = f'--output_dir "$here"/{output_of(record)}'
    for name, path in remade.items():
        lines[name] = f"--{name} {path}"
    for name in FUNCTION_FLAGS:
        if name in lines and parse_functions(record[name]):
            lines[name] = f"--{name} {functions_for_shell(record[name], code)}"
    reward_fn = lines.get("reward_fn", "")
    if reward_fn:
        lines["reward_fn"] = '"${reward_fn[@]}"'
    start = f'{launcher(record, layout)} "$here"/{shlex.quote(code.script)}'
    command = " \\\n  ".join([start, *lines.values(), '"$@"'])
    return RUN_SH.format(reward_fn=f"reward_fn=({reward_fn})", command=command)


def group_sh(folders: list[str]) -> str:
    return GROUP_SH.format(lines="\n".join(f'bash "$here"/{shlex.quote(name)}/run.sh "$@"' for name in folders))
