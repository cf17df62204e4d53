"""The README's commands, with the pip that `python -m venv` brings."""

import ensurepip
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

COMMANDS = re.findall(r"^pip (install .*)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)


def test_pip_takes_the_commands_of_the_readme():
    if not (wheel := next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"), None)):
        pytest.skip("this Python keeps its pip elsewhere")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        subprocess.run([*git, *step], check=True, capture_output=True)
    assert len(COMMANDS) >= 2
    for command in COMMANDS:
        arguments = shlex.split(command.replace("/path/to/rag-guard", str(Path.cwd())))
        offline = ["--dry-run", "--no-deps", "--no-index", "--no-build-isolation", "-I"]
        pip = [sys.executable, wheel / "pip", *arguments, *offline]
        done = subprocess.run(pip, capture_output=True, text=True)
        assert re.search("Would install rag.guard", done.stdout), done.stderr
