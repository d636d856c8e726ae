"""Finds the code that made a run: its script, and the files of --reward_fn and --env_fn. Hashes say which is which."""

import ast
import importlib.util
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from .records import Problem, sha256, started_as
from .scripts import is_unedited, parse, release_of, todays_script
from .sources import PastRun

FUNCTION_FLAGS = ("reward_fn", "env_fn")  # in the order in which reward_fn_sha256 covers their files


@dataclass
class Code:
    script: str  # its file's name
    files: dict[str, bytes]  # to write, by their paths in the new folder
    places: dict[str, str] = field(default_factory=dict)  # the path there of each source that the two flags name
    lacking: list[str] = field(default_factory=list)  # sentences for the user, as are the differences
    differences: list[str] = field(default_factory=list)


def gather(run: PastRun, given_script: Path | None) -> Code:
    code = find_script(run, given_script)
    add_functions(run, code)
    for name, content in code.files.items():
        for module in sorted(imports_of(parse(name, content))):
            if module.startswith(".") or not importlib.util.find_spec(module):
                code.lacking.append(f"{name} imports {module}, which the run did not keep and is not installed.")
    if any(name.startswith("earlier/") for name in run.files):
        code.differences.append("Its code was edited while it ran. This is the last text, and earlier/ has the others.")
    return code


def find_script(run: PastRun, given: Path | None) -> Code:
    wanted = run.record["script_sha256"]
    if given:
        code = Code(given.name, {given.name: given.read_bytes()})
        if sha256(code.files[given.name]) != wanted:
            code.differences.append(f"{given} is not the text that made the run.")
        return code
    for path, content in sorted(run.files.items()):
        if sha256(content) == wanted:
            name = PurePosixPath(path).name
            return Code(name, {name: content})
    if not is_unedited(run.record):
        name = started_as(run.record).name
        raise Problem(f"it does not hold the {name} that made it: ask its author, and give that file as --script")
    today = todays_script(run.record)
    code = Code(today.name, {today.name: today.read_bytes()})
    commit = release_of(run.record)
    if commit:
        advice = f"For that one, give --script the output of `git show {commit}:{today.name}`."
        code.differences.append(f"The run does not hold its script, so this is today's and not {commit}'s. {advice}")
    return code


def parse_functions(spec: object) -> list[tuple[str, str]]:
    """From "a.py:f,g,some.module:h" to each source with its names, as the scripts read it."""
    return re.findall(r"(.+?):(\w+(?:,\w+)*)(?:,(?=.*:)|$)", str(spec or ""))


def add_functions(run: PastRun, code: Code) -> None:
    """A file that the run did not keep is taken from where its flag points, if the run's hash says it is the same."""
    sources = [source for flag in FUNCTION_FLAGS for source, _ in parse_functions(run.record.get(flag))]
    kept = {}
    local = {}
    for source in sources:
        kept_as = run.record.get("functions", {}).get(source)
        if kept_as in run.files:
            kept[source] = run.files[kept_as]
        elif source.endswith(".py") and Path(source).is_file():
            local[source] = Path(source).read_bytes()
    found = kept | local
    text = b"".join(found.get(source, b"") for source in sources)
    if sources and sha256(text) != run.record.get("reward_fn_sha256"):
        found = kept
        if len(kept) == len(set(sources)):
            code.differences.append("The files under functions/ were edited after the run.")

    for source in dict.fromkeys(sources):
        is_file = source.endswith(".py")
        if not is_file and not stands_alone(run, source, found):
            code.differences.append(f"The module {source} is imported from this machine, and may not be the run's.")
            continue
        twins = [place for other, place in code.places.items() if Path(other) == Path(source)]  # a.py and ./a.py
        name = PurePosixPath(source).name if is_file else source.split(".")[-1] + ".py"
        place = twins[0] if twins else f"functions/{len(code.places) + 1}/{name}"
        code.places[source] = place
        if source in found:
            code.files[place] = found[source]
        else:
            unproven = " The file of that name here could not be shown to be the same." if source in local else ""
            code.lacking.append(f"{source} was not kept with the run.{unproven} Put its author's file at {place}.")


def stands_alone(run: PastRun, module: str, found: dict[str, bytes]) -> bool:
    """Whether the kept file of a module works outside its package."""
    if not re.fullmatch(r"[\w.]+", module):
        raise Problem(f"{module!r} is neither a Python file nor a module")
    if module not in found or run.record["functions"][module].endswith("/__init__.py"):
        return False
    imports = imports_of(parse(module, found[module]))
    return not any(name.startswith(".") for name in imports)


def imports_of(tree: ast.Module) -> set[str]:
    """The packages that a file imports at its top level. A relative import keeps its dot."""
    names = set()
    for node in tree.body:
        if isinstance(node, ast.Import):
            names |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names.add("." * node.level + (node.module or "").split(".")[0])
    return names
