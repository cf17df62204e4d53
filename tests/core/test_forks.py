"""A child that is forked while another thread holds a lock does not wait for that thread."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import faulthandler, os, threading
from rag_guard.scorers.text.lexicon import Lexicon

lexicon, inside = Lexicon("en"), threading.Event()

def stop_inside(frame, event, _):
    if event == "call" and frame.f_back and frame.f_back.f_code.co_name == "{caller}":
        if frame.f_code.co_name != "__enter__":
            inside.set()
            threading.Event().wait()

threading.setprofile(stop_inside)
threading.Thread(target=lambda: {work}, daemon=True).start()
assert inside.wait(60)
if not (child := os.fork()):
    faulthandler.dump_traceback_later(30, exit=True)
    print(bool({work}), flush=True)
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("work", "caller"), [("lexicon.stem('returns')", "stem"), ("lexicon.ordinary", "__get__")]
)
def test_a_fork_while_another_thread_reads_a_word(work, caller):
    command = [sys.executable, "-c", PROGRAM.format(work=work, caller=caller)]
    assert subprocess.check_output(command, text=True) == "True\n"
