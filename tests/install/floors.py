"""`make floors`: smoke tests with each direct dependency at the oldest release that we declare.

The base comes first and alone, since some extras need newer releases of its packages.
"""

import json
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
JUDGE = "openai>=3.4"
_BRIEFLY = ("-q", "--disable-warnings", "-p", "no:cacheprovider", "-k", "not ascii and not locale")


def declared():
    """The floors of the base and of the extras in `all`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    lines = [line for name in Requirement(extras["all"][0]).extras for line in extras[name]]
    return {
        (canonicalize_name(each.name), Version(bound.version))
        for each in map(Requirement, [*project["dependencies"], *lines, JUDGE])
        for bound in each.specifier
        if bound.operator == ">="
    }


def main(folder, options):
    def uv(*arguments, python=folder):
        command = [sys.executable, "-m", "uv", *arguments, "--python", python]
        return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout

    uv("venv", "--quiet", folder, python=sys.executable)
    uv("pip", "install", "--quiet", "pytest", "pytest-asyncio", "pytest-timeout")
    tried, failed = set(), 0
    for wanted, files in (
        (["."], ["without_extras.py", "test_terminals.py"]),
        ([".[all]", JUDGE], ["with_extras.py"]),
    ):
        oldest = ("--resolution", "lowest-direct", "--only-binary", ":all:")
        uv("pip", "install", "--quiet", *oldest, "--editable", *wanted)
        for each in json.loads(uv("pip", "list", "--quiet", "--format", "json")):
            tried.add((canonicalize_name(each["name"]), Version(each["version"])))
        pytest = [Path(folder, "bin", "python"), "-m", "pytest", *_BRIEFLY]
        failed |= subprocess.call([*pytest, *options, *(HERE / name for name in files)], cwd=ROOT)
    for name, floor in sorted(declared() - tried):
        print(f"{name} {floor} could not be installed, so it is no floor.")
        failed = 1
    return failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rag-guard-floors-") as temporary:
        sys.exit(main(temporary, sys.argv[1:]))
