"""Runs the real `rag-guard review`, and Chromium."""

import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from tests.commands import COMMAND

# Or Chromium would call its maker's servers.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def command(*arguments, env=None):
    """Gives `link`, `root` and `pid`. Once it has stopped, `output` is all else that it wrote."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([*COMMAND, "review", "--port", "0", *arguments], env=env, **pipes)
    running = SimpleNamespace(link=process.stdout.readline().strip(), pid=process.pid)
    try:
        assert running.link, process.stderr.read()
        running.root, running.token = re.fullmatch(r"(.*)#token=(.*)", running.link).groups()
        yield running
    finally:
        process.send_signal(signal.SIGINT)
        running.output = "".join(process.communicate(timeout=60))


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
