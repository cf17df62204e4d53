"""Which models are taken, and that each gets the input and the reading that its makers use."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from lettucedetect import HallucinationDetector
from safetensors.torch import load_file, save_file

from rag_guard import ConfigError, Exchange, Guard, Passage, QuickScorer
from rag_guard.scorers.hf import HfScorer
from rag_guard.scorers.hf.checkpoint import Checkpoint
from rag_guard.scorers.hf.convention import convention_of
from rag_guard.scorers.hf.network import Network
from rag_guard.scorers.hf.spans import read_spans, token_odds
from rag_guard.scorers.hf.windows import firm_sources
from rag_guard.scorers.local import ModelError
from tests.hf import kit

PAIRS = [(kit.TEXTS[0], "It opens at ten."), (kit.TEXTS[1], "Free."), (kit.TEXTS[2], "Um fünf.")]


def opened(folder):
    return Network(Checkpoint(str(folder)))


def by_transformers(folder, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**inputs).logits[0].detach().numpy()


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DebertaV2", "ModernBert"])
def test_a_padded_batch_equals_transformers_on_each_pair(tmp_path, family, batches):
    folder = kit.seeded(tmp_path / "m", f"{family}ForSequenceClassification", kit.THREE_WAY)
    network = opened(folder)
    found = network.logits([network.encode(*pair) for pair in PAIRS])
    assert len({len(each) for each in batches[1]}) > 1
    assert np.allclose(found, [by_transformers(folder, *pair) for pair in PAIRS], atol=1e-4)
    assert not np.allclose(found[0], found[1], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("MiniCheck-RoBERTa-Large", "It {rains}.[SEP]It is wet."),
        (
            "FactCG-DeBERTa-v3-Large",
            "It {rains}.\n\nChoose your answer: based on the paragraph above can we conclude that "
            '"It is wet."?\n\nOPTIONS:\n- Yes\n- No\nI think the answer is ',
        ),
    ],
)
def test_a_fact_checker_gets_its_own_form_and_one_means_supported(tmp_path, name, text):
    folder = kit.seeded(tmp_path / name, "DebertaV2ForSequenceClassification")
    network = opened(folder)
    [logits] = network.logits([network.encode("It {rains}.", "It is wet.")])
    no, yes = by_transformers(folder, text)
    assert network.convention.odds(logits, "supported") == pytest.approx(yes - no, abs=1e-4)


@pytest.mark.parametrize("question", ["When does the {museum} open?", ""])
def test_a_token_classifier_equals_lettucedetect(tmp_path, question):
    folder = kit.seeded(tmp_path / "m", "ModernBertForTokenClassification", window=8192)
    answer = "The museum opens at eleven. Tickets cost twenty euros. The café closes at five."
    passages = [*kit.TEXTS, "Dogs must wait outside. " * 30]
    contexts = tuple(Passage(text=text) for text in passages)
    exchange = Exchange(question=question, answer=answer, contexts=contexts)
    theirs = HallucinationDetector("transformer", model_path=str(folder), device="cpu")
    asked = {"context": passages, "answer": answer, "question": question or None}
    network, sources = opened(folder), firm_sources(exchange)

    odds, _ = token_odds(network, exchange, sources, "en")
    expected = {}
    tokens = theirs.predict(**asked, output_format="tokens")[:-1]  # The last is the separator.
    for place, token in zip(network.tokens(answer), tokens, strict=True):
        expected[place] = max(token["prob"], expected.get(place, 0))
    chances = {place: 1 / (1 + np.exp(-against)) for place, against in odds.items()}
    assert chances == pytest.approx(expected, abs=1e-5)

    analysis = QuickScorer().analyse(exchange)
    beliefs = read_spans(network, exchange, analysis, range(3), sources)
    spans = theirs.predict(**asked, output_format="spans")

    def letters(places):
        return {at for start, end in places for at in range(start, end) if answer[at] != " "}

    marked = letters(mark for belief in beliefs.values() for mark in belief.marks)
    assert marked == letters((span["start"], span["end"]) for span in spans)
    assert set() < marked < letters([(0, len(answer))])


@pytest.mark.parametrize(
    ("names", "meanings", "detects"),
    [
        ("CONTRADICTION NEUTRAL ENTAILMENT", "contradicted neutral supported", False),
        ("SUPPORTS REFUTES NOT_ENOUGH_INFO", "supported contradicted neutral", False),
        ("entailment not_entailment", "supported unsupported", False),
        ("contradiction entailment", "unsupported supported", False),
        ("hallucinated consistent", "unsupported supported", True),
    ],
)
def test_labels_are_read_by_their_names(names, meanings, detects):
    labels = {str(n): name for n, name in reversed(list(enumerate(names.split())))}
    config = {"architectures": ["BertForSequenceClassification"], "id2label": labels}
    found = convention_of("a/b", config, lambda _: True)
    assert (found.labels, found.detects) == (tuple(meanings.split()), detects)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id2label": None}, r"labels of m \(LABEL_0, LABEL_1\) do not say"),
        ({"id2label": {"0": "LABEL_0"}}, "do not say"),
        ({"id2label": {"0": "LABEL_0", "1": "LABEL_1", "2": "LABEL_2"}}, "do not say"),
        ({"id2label": {"0": "NEGATIVE", "1": "POSITIVE"}}, "do not say"),
        ({"id2label": {"1": "entailment", "2": "neutral"}}, "from 0"),
        ({"architectures": ["BertForTokenClassification"]}, "do not say"),
        ({"architectures": ["T5ForConditionalGeneration"]}, "neither a sequence classifier"),
        ({"id2label": {"0": "entailment", "1": "not_entailment"}}, "cannot use m"),
        ({"num_hidden_layers": 2}, "lacks some of its weights"),
    ],
)
def test_a_model_that_cannot_be_understood_is_refused(entailment, tmp_path, changes, message):
    kit.configure(shutil.copytree(entailment, tmp_path / "m"), **changes)
    with pytest.raises(ModelError, match=message):
        Guard(inline="hf:m")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "cannot read config.json"),
        ("config.json", b"\xff{", "not JSON"),
        ("config.json", b"[]", "no JSON object"),
        ("tokenizer.json", None, "no tokenizer"),
        ("tokenizer.json", b"{", "cannot use m"),
        ("model.safetensors", b"half", "cannot use m"),
    ],
)
def test_a_damaged_folder_is_named(entailment, tmp_path, file, content, message):
    path = shutil.copytree(entailment, tmp_path / "m") / file
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(ModelError, match=message):
        HfScorer("m").load()


def test_no_code_of_a_model_runs(entailment, tmp_path):
    folder = shutil.copytree(entailment, tmp_path / "m")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    kit.configure(folder, auto_map=own)
    HfScorer("m").load()  # transformers has this class itself.
    kit.configure(folder, architectures=["HHEMv2ForSequenceClassification"], model_type="HHEMv2")
    with pytest.raises(ModelError, match="needs remote code"):
        HfScorer("m").load()
    assert not (tmp_path / "ran").exists()


def test_weights_are_taken_from_safetensors_only_whole_or_in_shards(entailment, tmp_path):
    folder = shutil.copytree(entailment, tmp_path / "m")
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="no weights in the safetensors format"):
        HfScorer("m").load()
    shard = "model-00001-of-00001.safetensors"
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match="no weights in the safetensors format"):
        HfScorer("m").load()
    save_file(weights, folder / shard)
    HfScorer("m").load()


def test_a_separator_in_a_text_is_only_text(entailment):
    ids = opened(entailment).encode("One [SEP] two [CLS]", "Three [SEP]").ids
    assert (ids.count(1), ids.count(2)) == (1, 2)


@pytest.mark.parametrize("name", ["", "./missing", "/a/b", "a/b/c", "a/b@", "a/b@../c", "model"])
def test_a_name_that_is_no_model_is_refused_at_once(name):
    with pytest.raises(ConfigError, match=r"background: hf:.* is neither a folder nor owner/name"):
        Guard(background=f"hf:{name}")


def test_a_cached_commit_is_named_and_needs_no_hub(entailment, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached, old, new = tmp_path / "models--owner--name", "a" * 40, "b" * 40
    for commit in (old, new):
        shutil.copytree(entailment, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(new)

    def model_of(name):
        return HfScorer(name).score(Exchange(answer="Hello!")).model.partition("+")[0]

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    assert model_of("owner/name") == f"owner/name@{new}"
    assert model_of(f"owner/name@{old}") == f"owner/name@{old}"
    assert constants.HF_HUB_DISABLE_TELEMETRY
    with pytest.raises(ModelError, match=r"cannot be downloaded.*rag-guard pull"):
        model_of("owner/name@v2")


def test_a_folder_is_named_by_its_content(entailment, tmp_path):
    def model_of(folder):
        return HfScorer(str(folder)).score(Exchange(answer="Hello!")).model

    same = shutil.copytree(entailment, tmp_path / "a/entailment")
    other = kit.rigged(tmp_path / "b/entailment", sure=7)
    assert model_of(entailment) == model_of(same) != model_of(other)


@pytest.mark.model
def test_a_published_model_is_pulled_and_reads_meaning(cli):
    name = "hf:cross-encoder/nli-deberta-v3-xsmall"
    pulled = cli("pull", "--scorer", name, "--json").json
    assert len(pulled["revision"]) == 40
    with Guard(inline=name, store=False, deadline=120) as guard:
        source = "The shop pays the postage when you return an item."
        right, wrong = (
            guard.check(answer=answer, contexts=source)
            for answer in ("Return shipping is covered by the store.", "The buyer pays for that.")
        )
    assert right.grounding == "supported"
    assert wrong.grounding != "supported"
    assert wrong.risk > right.risk
