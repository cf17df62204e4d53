"""A scorer's model id changes with its risks, and with nothing else."""

import shutil

import pytest

from rag_guard import Exchange, QuickScorer
from rag_guard.scorers import versions
from rag_guard.scorers.local import hub


@pytest.fixture
def ids_after(tmp_path, monkeypatch):
    """Edits a copy of the package, and says which of quick's and local's ids that changed."""
    copy, local = tmp_path / "copy", tmp_path / "copy/scorers/local"
    shutil.copytree(versions._PACKAGE / "scorers", copy / "scorers")
    monkeypatch.setattr(versions, "_PACKAGE", copy)
    monkeypatch.setattr(versions, "of_quick", versions.of_quick.__wrapped__)
    monkeypatch.setattr(hub, "version", hub.version.__wrapped__)
    for name in ("GRAPH", "ADAPTER", "_BINDER", "_FITTED"):
        monkeypatch.setattr(hub, name, local / getattr(hub, name).name)

    def changed(path, edit):
        before = versions.of_quick(), hub.name()
        (copy / path).write_bytes(edit((copy / path).read_bytes()))
        return versions.of_quick() != before[0], hub.name() != before[1]

    return changed


def with_key(data):
    return data.replace(b"{", b'{"more": 1,', 1)


@pytest.mark.parametrize(
    ("path", "edit", "changes"),
    [
        ("scorers/quick/weights.json", with_key, (True, True)),
        ("scorers/text/languages/de.toml", lambda data: b'more = "x"\n' + data, (True, True)),
        ("scorers/text/languages/en-ordinary.txt", lambda data: data + b"0.5 more\n", (True, True)),
        ("scorers/text/speech_act_weights/fr.txt", lambda data: data + b"1,1,plus\n", (True, True)),
        ("scorers/local/fitted.json", with_key, (False, True)),
        ("scorers/local/adapter.safetensors", lambda data: data + b"\0", (False, True)),
        ("scorers/local/weights.py", lambda data: data + b"EPSILON = 1e-3\n", (False, True)),
        ("scorers/local/weights.py", lambda data: data + b'# More.\n"""More."""\n', (False, False)),
        ("scorers/text/languages/de.toml", lambda data: b"# More.\n" + data, (False, False)),
        (
            "scorers/text/speech_act_weights/fr.txt",
            lambda data: data.replace(b"\n", b"\r\n"),
            (False, False),
        ),
        ("scorers/quick/weights.json", lambda data: data.replace(b",", b",\n"), (False, False)),
    ],
)
def test_what_changes_an_id(ids_after, path, edit, changes):
    assert ids_after(path, edit) == changes


def test_quick_names_its_id():
    assert QuickScorer().score(Exchange(answer="It costs $5.")).model == versions.of_quick()


def test_a_model_folder_is_known_by_its_contents(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"one")
    first = hub.name(tmp_path)
    (tmp_path / "README.md").write_text("About it.")
    assert hub.name(tmp_path) == first
    (tmp_path / "model.onnx").write_bytes(b"two")
    assert hub.name(tmp_path) != first
