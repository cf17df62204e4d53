"""The runtime around the model: its logits, users' folders, threads and deadlines."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from rag_guard._util import deadline
from rag_guard.errors import ConfigError
from rag_guard.scorers.local import LocalScorer, ModelError, hub
from rag_guard.scorers.local.model import EntailmentModel

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())


def assert_matches(folder, column):
    opinions = EntailmentModel(folder, 1).read((row["premise"], row["claim"]) for row in REFERENCE)
    contradiction, entailment, neutral = np.array([row[column] for row in REFERENCE]).T
    expected = [np.logaddexp(contradiction, neutral) - entailment, contradiction - neutral]
    errors = np.abs(np.array(opinions).T - expected)
    assert errors.mean() < 0.2
    assert errors.max() < 0.7


@pytest.mark.model
def test_the_built_model_matches_transformers_with_the_adapter(scorer):
    assert_matches(hub.pull(), "tuned")


@pytest.mark.model
def test_without_the_adapter_it_matches_the_original_model(scorer, tmp_path):
    sizes = {name: t for name, t in load_file(hub.ADAPTER).items() if name.endswith("input_size")}
    save_file(sizes, tmp_path / "sizes.safetensors")
    hub.build(tmp_path / "original", tmp_path / "sizes.safetensors")
    assert_matches(tmp_path / "original", "original")


def test_a_users_model_is_read_by_its_own_labels(own_folder):
    good, bad = EntailmentModel(own_folder, 1).read(
        [("a zebra", "a horse"), ("a horse", "a zebra")]
    )
    assert good == (-8, 0)
    assert bad == (8, 0)


def test_no_part_of_a_claim_is_cut_off(own_folder):
    claims = ["x " * place + "zebra" + " x" * (300 - place) for place in (0, 150, 300)]
    opinions = EntailmentModel(own_folder, 1).read(("a horse", claim) for claim in claims)
    assert [opinion.unsupported for opinion in opinions] == [8, 8, 8]


def test_any_part_of_a_long_premise_can_give_support(own_folder):
    premises = ["veto " * 200 + "x " * 100, "veto " * 300]
    opinions = EntailmentModel(own_folder, 1).read((premise, "a horse") for premise in premises)
    assert [opinion.unsupported for opinion in opinions] == [-8, 8]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("onnx/model.onnx", None, "has no model.onnx"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("onnx/model.onnx", "not a model", "cannot use the model in"),
        ("config.json", "{", "cannot use the model in"),
        ("config.json", '{"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}', 'name "entailment"'),
        ("config.json", '{"id2label": {"0": "entailment", "1": "b", "2": "c"}}', "each label"),
    ],
)
def test_a_broken_folder_is_explained(own_folder, name, content, message):
    if content is None:
        (own_folder / name).unlink()
    else:
        (own_folder / name).write_text(content)
    with pytest.raises(ModelError, match=message):
        LocalScorer(own_folder).load()


@pytest.mark.parametrize("given", [{"model": "nowhere"}, {"threads": 0}, {"threads": "2"}])
def test_bad_arguments_fail_at_construction(given):
    with pytest.raises(ConfigError, match=next(iter(given))):
        LocalScorer(**given)


def test_many_callers_share_the_models_threads(own_folder, monkeypatch):
    model, used = EntailmentModel(own_folder, 2), set()
    opinion = model._opinion
    monkeypatch.setattr(
        model, "_opinion", lambda *p: used.add(threading.get_ident()) or opinion(*p)
    )

    def ask(caller):
        pairs = [(f"{caller} {n}", "zebra" if n == caller else "horse") for n in range(12)]
        return [each.unsupported > 0 for each in model.read(pairs)].index(True)

    with ThreadPoolExecutor(12) as callers:
        assert list(callers.map(ask, range(12))) == list(range(12))
    assert len(used) <= 2


def test_reading_stops_at_the_deadline(own_folder):
    model, asked = EntailmentModel(own_folder, 1), []

    def pairs():
        for number in range(1000):
            asked.append(number)
            time.sleep(0.01)
            yield "a horse", str(number)

    with deadline.within(0.05), pytest.raises(TimeoutError):
        model.read(pairs())
    assert len(asked) < 10
    assert model.read([("a horse", "a horse")]) == [(-8, 0)]
