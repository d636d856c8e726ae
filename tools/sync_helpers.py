"""Keep the scripts' helpers identical: a top-level function, class or constant of one name is the same text in each.

python tools/sync_helpers.py          # list the helpers that differ
python tools/sync_helpers.py ppo.py   # copy ppo.py's helpers over their twins
"""

import argparse
import ast
import sys
from pathlib import Path

SCRIPTS = ["sft.py", "reward_model.py", "dpo.py", "online_dpo.py", "ppo.py", "rloo.py", "grpo.py"]


def helpers(source: str) -> dict[str, str]:
    """The text of each helper, by its name."""
    lines = source.split("\n")
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found[ast.unparse(target)] = "\n".join(lines[node.lineno - 1 : node.end_lineno])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in ("Args", "main"):
            first = min(part.lineno for part in [node, *node.decorator_list])
            found[node.name] = "\n".join(lines[first - 1 : node.end_lineno])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", nargs="?", choices=SCRIPTS, help="the script whose helpers are right")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent.parent)
    args = parser.parse_args()
    texts = {name: (args.folder / name).read_text(encoding="utf-8") for name in SCRIPTS}
    first_seen: dict[str, tuple[str, str]] = {}  # a helper's name: the first script that has it, and its text there
    differences = []
    scripts = [script for script in SCRIPTS if script != args.source]
    if args.source:
        scripts.insert(0, args.source)
    for script in scripts:
        for name, text in helpers(texts[script]).items():
            origin, original = first_seen.setdefault(name, (script, text))
            if text == original:
                continue
            if origin == args.source:
                texts[script] = texts[script].replace(text, original)
                (args.folder / script).write_text(texts[script], encoding="utf-8")
                print(f"copied {name} to {script}")
            else:
                differences.append(f"{name} differs between {origin} and {script}")
    if differences:
        sys.exit("\n".join(differences))


if __name__ == "__main__":
    main()
