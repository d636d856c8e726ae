"""The scripts of earlier releases, from the repository's history."""

import os
import subprocess

import pytest
from helpers import ROOT


def released(commit, script):
    shown = subprocess.run(["git", "show", f"{commit}:{script}.py"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        give_up = pytest.fail if os.getenv("REQUIRE_ENGINES") else pytest.skip
        give_up("needs the repository's history")
    return shown.stdout.decode()
