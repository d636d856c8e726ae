"""The scripts stand alone and stay twins, the wheel works, and the manual's commands and links hold."""

import ast
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import tyro
from helpers import ROOT, SCRIPTS, command_line

FILES = [*(ROOT / f"{script}.py" for script in SCRIPTS), *sorted(ROOT.glob("examples/dpo_*.py"))]
NAMES = [path.relative_to(ROOT).as_posix().removesuffix(".py") for path in FILES]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "benchmark/README.md", *FILES]
LAUNCH = re.compile(rf"((?:accelerate launch|python) (?!-m benchmark)[^\n`]*?)\b({'|'.join(NAMES)})\.py +(--[^\n`#]*)")
LAUNCHES = [match for page in PAGES for match in LAUNCH.findall(re.sub(r"\\+\n", " ", page.read_text()))]


def sync(*words):
    return subprocess.run([sys.executable, ROOT / "tools/sync_helpers.py", *words], capture_output=True, text=True)


def test_helpers_of_one_name_are_one_text():
    assert sync().stderr == ""


def test_a_changed_helper_is_found_and_copied(tmp_path):
    for script in SCRIPTS:
        shutil.copy(ROOT / f"{script}.py", tmp_path)
    source = (ROOT / "ppo.py").read_text().replace('f"error: {problem}"', 'f"oops: {problem}"')
    (tmp_path / "ppo.py").write_text(source.replace("FORMAT_VERSION = ", "FORMAT_VERSION = 7"))
    assert all(f"{name} differs" in sync("--folder", tmp_path).stderr for name in ("Refusal", "FORMAT_VERSION"))
    assert sync("ppo.py", "--folder", tmp_path).returncode == 0
    for script in SCRIPTS:
        assert all(text in (tmp_path / f"{script}.py").read_text() for text in ("oops: ", "FORMAT_VERSION = 7"))


@pytest.mark.parametrize("path", FILES, ids=NAMES)
def test_a_script_imports_nothing_from_here_and_no_engine_unasked(path):
    top = [node for node in ast.parse(path.read_text()).body if "Import" in type(node).__name__]
    names = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in top}
    assert "torch" in names and not names & {*SCRIPTS, "examples", "benchmark", "tools"}
    assert not names & {"trl", "peft", "bitsandbytes", "vllm", "deepspeed", "wandb"}


def test_every_launch_line_in_the_manual_parses_and_asks_for_bf16():
    assert {script for _, script, _ in LAUNCHES} == set(NAMES)
    for launcher, script, flags in LAUNCHES:
        tyro.cli(importlib.import_module(script.replace("/", ".")).Args, args=shlex.split(flags), use_underscores=True)
        assert launcher.startswith("python") or re.search("bf16|--cpu|--config_file", launcher + flags), flags


@pytest.mark.parametrize("page", [page for page in [*PAGES, ROOT / "CHANGELOG.md"] if page.suffix == ".md"], ids=str)
def test_links_lead_to_a_file_and_a_heading(page):
    text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (path, anchor)


def test_the_wheel_trains_outside_the_checkout(world, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert {path.stem for path in (tmp_path / "site/onefile_rlhf").iterdir()} == {*SCRIPTS, "tools", "benchmark"}
    tools = {path.stem for path in (tmp_path / "site/onefile_rlhf/tools").iterdir()}
    assert tools == {"convert_data", "conversion", "merge_adapter", "past_runs", "rerun", "upgrade_run", "upload"}
    words = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", "-m", "onefile_rlhf.ppo"]
    words += command_line("ppo", tmp_path / "out", world.flags("ppo"))[1:]
    subprocess.run(words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert (tmp_path / "out/model.safetensors").exists()
    assert (tmp_path / "out/ppo.py").read_bytes() == (ROOT / "ppo.py").read_bytes()
