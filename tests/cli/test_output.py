"""Users' texts cannot steer a terminal, and other accounts cannot read them."""

import json
import os
import stat
import sys
import unicodedata
from pathlib import Path

import pytest

from rag_guard.evaluation import Run
from tests.evaluation.support import BAD, saved

ODD = "\x1b[2J\x9b2J\x9d0;x\x07\x7f\u202e"
ROW = {
    "id": f"a{ODD}",
    "question": f"How long is the return window? {ODD}",
    "answer": f"The return window {ODD} is 60 days.",
    "contexts": [f"The return window {ODD} is 30 days."],
    "history": [{"role": "user", "content": ODD}],
    "tags": [ODD],
    "user_id": ODD,
    f"shop{ODD}": ODD,
}

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")


def test_no_command_prints_a_control_character(cli, make_guard):
    guard = make_guard(off_topic=True, min_length=1_000)
    guard.check(**{k: v for k, v in ROW.items() if "shop" not in k}, metadata={ODD: ODD})
    guard.feedback(ROW["id"], helpful=False, comment=ODD)
    rows = saved("a.jsonl", [ROW, ROW | {"id": "b"}])
    commands = [
        *(("check", rows), ("eval", rows, "--by", f"shop{ODD}", "--save", "main")),
        *(("compare", "main", "main"), ("queue", "list"), ("queue", "show", ROW["id"])),
        *(("export",), ("status",)),
    ]
    for command in (*commands, *((*each, "--json") for each in commands), ("dataset", "sample")):
        done = cli(*command)
        assert (done.code, bool(done.out)) == (0, True), (command, done.err)
        printed = {c for c in done.out + done.err if unicodedata.category(c) in ("Cc", "Cf")}
        assert printed == {"\n"}, command
    assert json.loads(cli("export").out)["answer"] == ROW["answer"]


@posix
@pytest.mark.parametrize("existing", [False, True])
def test_every_file_with_texts_is_private(cli, guard, existing, request):
    usual = os.umask(0)
    request.addfinalizer(lambda: os.umask(usual))
    guard.check(**BAD)
    rows = saved("a.jsonl", [BAD])
    reports = ["--html", "out/a.html", "--csv", "out/a.csv", "--junit", "out/a.xml"]
    for _ in range(1 + existing):
        for path in Path("out").glob("*"):
            path.chmod(0o644)
        cli("eval", rows, "--fail-under", "faithfulness=1", "--save", "out/a.run", *reports)
        Run("out/a.run").save("out/b.run")
        cli("compare", "out/a.run", "out/b.run", "--html", "out/b.html")
    cli("export", "out/all.jsonl")
    cli("dataset", "sample", "--out", "out/rows.jsonl")
    assert [stat.S_IMODE(path.stat().st_mode) for path in Path("out").iterdir()] == [0o600] * 8


@posix
def test_a_report_can_go_to_a_pipe_whose_mode_stays(cli):
    os.mkfifo("pipe")
    Path("pipe").chmod(0o666)
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert cli("eval", saved("a.jsonl", [BAD]), "--csv", "pipe").code == 0
        assert BAD["answer"].encode() in pipe.read()
    assert stat.S_IMODE(Path("pipe").stat().st_mode) == 0o666
