"""Coverage-guided fuzzing: `make fuzz`. The arguments are libFuzzer's, or files to run again.

`make fuzz` runs it on Linux, outside CI. It fails on an exception, on an offset outside its text,
and on a step whose time grows much faster than its input. A failing input is saved in build/fuzz/,
and `python -m tests.fuzz FILE` runs it again.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["rag_guard"]):
    from tests.fuzz import target

FOLDER = Path("build/fuzz")
# The fuzzer cannot see into regular expressions, so it is told what they look for.
_WORDS = [
    *(target.APART, "\x00", "\udc80", "\r\n", "\n\n", "\n- ", "\n1. ", "\n# ", "\n|---|\n"),
    *("```", "**", "<think>", "</think>", "<br>", "&amp;", "[1]", "](", "https://", "\\u00e9"),
    *('{"a": ', "null", "[at]", "%40", "+44 ", "1,200.50", "1e999", "9" * 30, "0/0", "2026-02-30"),
    *("24:00", " p.m.", " per ", " to ", "not ", *"%€²½٣万。…İßﬁ😀"),
    *"\u00a0\u00ad\u0301\u200b\u2028\u202e\ufeff",
]


def main():
    corpus, words = FOLDER / "corpus", FOLDER / "words.dict"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    spelled = (word.encode(errors="surrogateescape").hex(" ").split() for word in _WORDS)
    words.write_text("".join('"\\x' + "\\x".join(codes) + '"\n' for codes in spelled))

    # Or reading the language tables would count as the first input's time.
    target.quick.load()
    again = any(not argument.startswith("-") for argument in sys.argv[1:])
    options = [f"-dict={words}", f"-artifact_prefix={FOLDER}/", "-max_len=4096", "-timeout=120"]
    arguments = [sys.argv[0], *options, *sys.argv[1:], *([] if again else [str(corpus)])]
    atheris.Setup(arguments, target.run)
    atheris.Fuzz()


main()
