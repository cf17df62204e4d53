"""The manual: its programs run, its links lead somewhere, and its reference is current."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import rag_guard
from docs import generate
from rag_guard.settings import Settings
from tests.conftest import ROOT
from tests.judge.openai_server import OpenAIServer, Raw, ruling, verdicts
from tests.langchain.providers import completion

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RIGHT = "Items must be unused. The return window is 30 days."
WRONG = "Items must be unused. The return window is 60 days."
_BLOCK = re.compile(r"(<!-- not run: .*-->\n)?```python\n((?:.*\n)*?)```")


def programs_of(page):
    return [code for skipped, code in _BLOCK.findall(page.read_text("utf-8")) if not skipped]


def headings_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    return re.findall(r"^#+ (.*)", prose, re.MULTILINE)


def anchors_of(page):
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings_of(page)]


def assistant(answer):
    """A model that calls its first tool, if it has any, and then gives `answer`."""

    def reply(call):
        if "response_format" in call.body:  # As the judge.
            fault = {"verdict": "contradicted", "reason": "says 60 days; passage 1 says 30 days"}
            found = [fault if "60" in claim else {"quotes": [1]} for claim in call.claims]
            return verdicts(*(ruling(n, **each) for n, each in enumerate(found, 1)))
        tools = call.body.get("tools") if call.body["messages"][-1]["role"] == "user" else None
        whole, chunks = completion({"content": "" if tools else answer})
        if tools:
            function = {"name": tools[0]["function"]["name"], "arguments": '{"query": "jacket"}'}
            called = {"id": "call-1", "type": "function", "function": function}
            whole["choices"][0]["message"]["tool_calls"] = [called]
            chunks[0]["choices"][0]["delta"]["tool_calls"] = [{"index": 0, **called}]
            for last in (whole, chunks[-2]):
                last["choices"][0]["finish_reason"] = "tool_calls"
        if not call.body.get("stream"):
            ChatCompletion.model_validate(whole)
            return Raw(whole)
        events = [json.dumps(chunk) for chunk in chunks if ChatCompletionChunk(**chunk)]
        body = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
        return Raw(body, headers={"Content-Type": "text/event-stream"})

    return reply


@pytest.fixture
def openai(monkeypatch):
    with OpenAIServer(chat=assistant(WRONG)) as server:
        # LlamaIndex reads only OPENAI_API_BASE. The proxy keeps any other request on loopback.
        others = {"OPENAI_API_BASE": server.url, "https_proxy": "http://127.0.0.1:9"}
        for name, value in (server.environment | others).items():
            monkeypatch.setenv(name, value)
        yield server


RECIPES = programs_of(ROOT / "docs/recipes.md")


@pytest.mark.parametrize("answer", [RIGHT, WRONG], ids=["right", "wrong"])
@pytest.mark.parametrize("recipe", RECIPES, ids=anchors_of(ROOT / "docs/recipes.md")[1:])
def test_a_recipe_serves_the_right_answer_and_withholds_the_wrong(openai, capsys, recipe, answer):
    openai.chat = assistant(answer)
    Path("recipe.py").write_text(recipe)
    with runpy.run_path("recipe.py", run_name="__main__")["guard"] as guard:
        queued = [(item.reason, *item.reasons) for item in guard.queue.pending()]
    printed = capsys.readouterr().out.strip()
    if answer == RIGHT:
        assert (printed, queued) == (RIGHT, [])
    else:
        assert printed.endswith(guard.settings.fallback_text) and "60" not in printed
        assert queued == [("blocked", "says 60 days; passage 1 says 30 days")]


def test_the_readme_shows_the_first_recipe():
    assert programs_of(ROOT / "README.md") == RECIPES[:1]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.model] * ('"local"' in program))
        for page in PAGES
        if page.stem not in ("README", "recipes", "reference")
        and (program := "".join(programs_of(page)))
    ],
)
def test_the_code_of_a_page_runs(openai, page):
    """The blocks of a page are one program, whose model gives the wrong answer."""
    Path("page.py").write_text("\n".join(programs_of(page)))
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_settings_files_are_valid():
    texts = "".join(page.read_text("utf-8") for page in PAGES)
    files = re.findall(r"```toml\n(.*?)```", texts, re.DOTALL)
    assert files
    for text in files:
        Path("rag_guard.toml").write_text(text)
        Settings.load(settings_file="rag_guard.toml")


def leads_nowhere(folder, link):
    path, _, anchor = link.partition("#")
    target = folder / path
    return not target.exists() or (bool(anchor) and anchor not in anchors_of(target))


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {link}"
        for page in [*PAGES, ROOT / "CHANGELOG.md", *(ROOT / "training").rglob("README.md")]
        for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", page.read_text("utf-8"))
        if leads_nowhere(page.parent, page.name * link.startswith("#") + link)
    ]
    assert broken == []


def test_the_code_names_only_pages_that_exist():
    broken = [
        f"{path.name}: {link}"
        for folder in ("rag_guard", "integrations", "examples", "benchmarks", "training")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".html", ".yml")
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", path.read_text("utf-8"))
        if leads_nowhere(ROOT, link)
    ]
    assert broken == []


def test_the_reference_is_current():
    assert generate.PAGE.read_text("utf-8") == generate.reference(), "run `make docs`"


def test_every_setting_and_public_name_is_described():
    notes = generate.attribute_docs(Settings)
    assert [name for name in Settings.model_fields if not notes.get(name)] == []
    assert [name for name in rag_guard.__all__ if not generate.doc_of(rag_guard, name)] == []
