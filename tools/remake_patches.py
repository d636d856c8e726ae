"""Remake the patches in examples/ against today's scripts. Each keeps the text that it opens with. Needs GNU patch.

python tools/remake_patches.py          # after a script has changed
python tools/remake_patches.py kto.py   # take examples/kto.patch from this patched script, which you have edited
"""

import argparse
import difflib
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def remake(patch: Path, edited: Path | None) -> str | None:
    """Write the patch anew, or leave it as it is and say why."""
    header, _, diff = patch.read_text(encoding="utf-8").partition("\n--- ")
    script = patch.parent.parent / diff.split()[0]
    with tempfile.TemporaryDirectory() as scratch:
        if not edited:
            edited = Path(scratch, f"{patch.stem}.py")
            words = ["patch", "--merge", "--force", "--silent", "-o", str(edited), str(script), str(patch)]
            if subprocess.run(words).returncode > 1:  # 1 is a conflict
                return f"{patch.name} cannot be applied to {script.name}"
        text = edited.read_text(encoding="utf-8")
    if re.search(r"(?m)^(<{7}|>{7})", text):
        kept = Path(tempfile.mkdtemp(), edited.name)
        kept.write_text(text, encoding="utf-8")
        return f"{patch.name} has conflicts with {script.name}: resolve them in {kept}, and run this on that file"
    before = script.read_text(encoding="utf-8").splitlines(keepends=True)
    after = text.splitlines(keepends=True)
    new_diff = "".join(difflib.unified_diff(before, after, script.name, edited.name))
    patch.write_text(f"{header}\n{new_diff}", encoding="utf-8")
    print(f"remade {patch.name}")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("edited", nargs="*", type=Path, help="patched scripts, each named as its patch")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent.parent)
    args = parser.parse_args()
    patches = {patch.stem: patch for patch in sorted(args.folder.absolute().glob("examples/*.patch"))}
    for path in args.edited:
        if not path.is_file() or path.stem not in patches:
            sys.exit(f"error: {path} must be a file named as one of the patches: {', '.join(patches)}")
    edited = {path.stem: path for path in args.edited}
    names = list(edited) if edited else list(patches)
    errors = []
    for name in names:
        problem = remake(patches[name], edited.get(name))
        if problem:
            errors.append(f"error: {problem}")
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
