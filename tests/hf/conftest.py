import pytest

from rag_guard.scorers.hf.network import Network
from tests.commands import cli
from tests.hf import kit

__all__ = ["cli"]


@pytest.fixture(scope="session")
def entailment(tmp_path_factory):
    return kit.rigged(tmp_path_factory.mktemp("models") / "entailment")


@pytest.fixture(scope="session")
def checker(tmp_path_factory):
    return kit.rigged(tmp_path_factory.mktemp("models") / "checker", ("unsupported", "supported"))


@pytest.fixture(scope="session")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tagger"
    return kit.rigged(folder, ("LABEL_0", "LABEL_1"), by_token=True, window=256)


@pytest.fixture
def batches(monkeypatch):
    """Each batch that a model ran."""
    seen, forward = [], Network._forward

    def watched(network, batch):
        seen.append(batch)
        return forward(network, batch)

    monkeypatch.setattr(Network, "_forward", watched)
    return seen
