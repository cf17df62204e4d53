"""A feature's name is the same in the checks, the declarations, the weights and the priors."""

import json
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import get_args

import pytest
from mypy import api

from rag_guard.scorers.quick import features, signals
from rag_guard.scorers.text.lexicon import languages, table

ROOT = Path(__file__).parents[2]


@pytest.fixture
def weights():
    return json.loads((files("rag_guard.scorers.quick") / "weights.json").read_text("utf-8"))


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(weights):
        (tmp_path / "weights.json").write_text(json.dumps(weights))
        monkeypatch.setattr(signals, "files", lambda package: tmp_path)
        return signals.fitted.__wrapped__()

    return load


@pytest.mark.parametrize("part", ["checks", "instructed"])
def test_a_weight_without_a_declared_feature_fails_at_load(load, weights, part):
    weights[part]["promise"]["coverage"] = 1.0
    with pytest.raises(ValueError, match=r"undeclared features: promise\.coverage$"):
        load(weights)


@pytest.mark.parametrize("name", ["reported", "bias"])
def test_a_declared_feature_without_a_weight_fails_at_load(load, weights, name):
    del weights["checks"]["promise"][name]
    with pytest.raises(ValueError, match=rf"lacks declared features: promise\.{name}$"):
        load(weights)


def test_the_priors_are_those_of_the_declared_features():
    priors = tomllib.loads((ROOT / "training/quick/priors.toml").read_text("utf-8"))
    priors["invention_at_length"] = priors["invention"]
    features.validate(priors, "priors.toml")
    priors["promise"]["reproted"] = 1.0
    with pytest.raises(ValueError, match=r"priors\.toml has undeclared features"):
        features.validate(priors, "priors.toml")


def test_mypy_rejects_a_misspelt_feature(tmp_path):
    program = tmp_path / "check.py"
    program.write_text(
        Path(features.__file__).read_text("utf-8")
        + 'right: Features = {"coverage": 1}\nwrong: Features = {"covrage": 1}\n'
    )
    options = ["--config-file=", "--no-site-packages", f"--cache-dir={tmp_path / 'cache'}"]
    report, _, _ = api.run([*options, str(program)])
    [error] = [line for line in report.splitlines() if ": error:" in line]
    assert "covrage" in error


def test_every_kind_of_opposite_in_a_language_table_is_a_declared_feature():
    listed = {scale for code in languages() for scale in table(code).get("scales", {})}
    assert listed | {"period"} == set(get_args(features.Scale))
