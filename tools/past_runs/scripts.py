"""A script's flags, read from its text and spelled as tyro takes them, and which scripts are this project's own."""

import ast
import json
import re
from dataclasses import dataclass
from pathlib import Path

from .records import Problem, Record, format_of, sha256

ROOT = Path(__file__).resolve().parents[2]  # where today's scripts are, in a checkout and installed
SCRIPTS = {  # each by a setting that no later one in this list has
    "num_generations": "grpo",
    "rloo_k": "rloo",
    "vf_coef": "ppo",
    "temperature": "online_dpo",
    "beta": "dpo",
    "center_rewards_coefficient": "reward_model",
    "train_on_prompt": "sft",
}
RELEASED = {  # by commit, how each script's SHA-256 begins. A script that is neither here nor today's is a user's copy.
    "e40aac0": "2f3d9fd7e8a3 590b7fd12470 3c6c8a13d876 ef87995a3aa1 909aae6ec819 dd1fe1d9fe0e".split(),
    "4ea4cd3": "1ac93d109f94 2c3e94ac1d62 7e35036f1aee b00e5ca5d304 6ffd685be047 9f353990a93d".split(),
    "2f3e065": "6d5c2323c419 f8ada2c2ea65 63690aaa7edc ea78e52e246f 9ebecf191611 20f41886507e e2f2ee2bf191".split(),
}
NO_DEFAULT = object()  # the flag is required, or only running the script would give its default


@dataclass
class Flag:
    name: str
    default: object  # as JSON holds it, or NO_DEFAULT
    is_switch: bool  # it is given as --name or --no_name

    def words(self, value: object) -> list[str]:
        """The words that give it this value. No part of the value can pass for another flag."""
        if self.is_switch and isinstance(value, bool):
            return [f"--{self.name}" if value else f"--no_{self.name}"]
        items = value if isinstance(value, list) else [value]
        texts = [str(item) for item in items]
        is_nested = any(isinstance(item, list | dict) for item in items)
        has_flag = any(text.startswith("-") and not re.fullmatch(r"-\d[\d.e+-]*", text) for text in texts[1:])
        if self.is_switch or is_nested or has_flag or "\0" in "".join(texts):
            raise Problem(f"--{self.name} cannot be given as {value!r} on a command line")
        if texts and texts[0].startswith("-"):
            return [f"--{self.name}={texts[0]}", *texts[1:]]
        return [f"--{self.name}", *texts]


def parse(name: str, content: bytes) -> ast.Module:
    try:
        return ast.parse(content)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Problem(f"{name} is not Python: {error}") from None


def read_flags(name: str, content: bytes) -> dict[str, Flag]:
    """The fields of the script's `Args`, in their order, without those that it sets at start-up."""
    classes = [node for node in parse(name, content).body if isinstance(node, ast.ClassDef) and node.name == "Args"]
    if not classes:
        raise Problem(f"{name} has no class Args")
    flags = {}
    for node in classes[-1].body:
        if not isinstance(node, ast.AnnAssign) or not isinstance(node.target, ast.Name):
            continue
        kind = ast.unparse(node.annotation)
        if "ClassVar" in kind or node.value and "init=False" in ast.unparse(node.value):
            continue
        is_switch = kind == "bool" and node.value is not None
        flags[node.target.id] = Flag(node.target.id, default_of(node.value), is_switch)
    return flags


def default_of(node: ast.expr | None) -> object:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "Path" and node.args:
        node = node.args[0]
    if node is None:
        return NO_DEFAULT
    try:
        return json.loads(json.dumps(ast.literal_eval(node)))
    except (ValueError, TypeError):
        return NO_DEFAULT


def flags_in(path: Path) -> dict[str, Flag]:
    return read_flags(str(path), path.read_bytes())


def writes_format_1(flags: dict[str, Flag]) -> bool:
    """Whether a script with these flags is that old. It took its precision only from the launcher."""
    return "bf16" not in flags


def was_grpo_in_rloo(record: Record) -> bool:
    """In format 1, rloo.py had the losses that are now grpo.py's."""
    return format_of(record) == 1 and "rloo_k" in record and record.get("loss_type", "rloo") != "rloo"


def todays_script(record: Record) -> Path:
    """The one that has this run's algorithm, or from which its script was copied."""
    if was_grpo_in_rloo(record):
        return ROOT / "grpo.py"
    for setting, name in SCRIPTS.items():
        if setting in record:
            return ROOT / f"{name}.py"
    raise Problem("none of the scripts wrote its args.json")


def release_of(record: Record) -> str | None:
    """The commit of the earlier release whose script made this run, unedited."""
    for commit, hashes in RELEASED.items():
        if record["script_sha256"][:12] in hashes:
            return commit
    return None


def is_unedited(record: Record) -> bool:
    todays = {sha256((ROOT / f"{name}.py").read_bytes()) for name in SCRIPTS.values()}
    return record["script_sha256"] in todays or release_of(record) is not None
