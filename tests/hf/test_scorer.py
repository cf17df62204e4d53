"""What the scorer makes of a model's beliefs. The models obey "confirmed", "denied" and "zebra"."""

import json
import shutil
from pathlib import Path

import pytest

from rag_guard import ConfigError, Exchange, Passage, QuickScorer
from rag_guard.scorers.hf import HfScorer
from rag_guard.scorers.quick.signals import UNDECIDED
from rag_guard.types.exchange import ToolCall
from tests.core.doubles import eventually
from tests.hf import kit

SOURCE = "The shop pays the postage when you return an item."
REWORDED = "The store covers the postage when you send an item back."
GERMAN = "Das Porto für die Rücksendung wird von dem Geschäft übernommen."
FILLER = "Our bakery has sold bread in the old town for many years."


def scored(folder, answer, *contexts, **more):
    passages = tuple(Passage(text=each) if isinstance(each, str) else each for each in contexts)
    return HfScorer(str(folder)).score(Exchange(answer=answer, contexts=passages, **more))


def statuses(assessment):
    return [claim.status for claim in assessment.claims]


@pytest.mark.parametrize("labels", [kit.THREE_WAY, kit.THREE_WAY[::-1]])
def test_a_claim_in_another_language_is_decided_in_any_order_of_labels(
    tmp_path, make_guard, labels
):
    guard = make_guard(inline=f"hf:{kit.rigged(tmp_path / 'm', labels)}")
    assert make_guard().check(answer=GERMAN, contexts=f"{SOURCE} It is denied.").action == "pass"
    right = guard.check(answer=GERMAN, contexts=f"{SOURCE} It is confirmed.")
    wrong = guard.check(answer=GERMAN, contexts=f"{SOURCE} It is denied.")
    assert (right.action, statuses(right)) == ("pass", ["supported"])
    assert (wrong.action, statuses(wrong)) == ("flag", ["contradicted"])
    assert [place.passage for place in wrong.claims[0].evidence] == [0]
    assert guard.settings.deadline == 20


@pytest.mark.parametrize("answer", [REWORDED, GERMAN, " ".join([GERMAN] * 30)])
def test_neutral_is_undecided_however_many_claims_are(tmp_path, answer):
    found = scored(kit.rigged(tmp_path / "m", sure=2), answer, SOURCE)
    assert set(statuses(found)) == {"undecided"}
    assert found.risk < QuickScorer().thresholds.flag_at


def test_an_entailment_models_silence_raises_no_doubt_about_an_assistant(entailment):
    answer = "The store covers the postage, the box and the tape when you send an item back."

    def added_risk(origin):
        passage = Passage(text=SOURCE, origin=origin)
        before = QuickScorer().score(Exchange(answer=answer, contexts=(passage,))).claims[0].risk
        return scored(entailment, answer, passage).claims[0].risk - max(before, UNDECIDED)

    assert added_risk("system") <= 0 < added_risk("document")


def test_a_fact_checker_that_is_sure_flags_and_never_blocks(checker, tmp_path, make_guard):
    sure = make_guard(inline=f"hf:{checker}").check(answer=REWORDED, contexts=SOURCE)
    assert (sure.action, statuses(sure)) == ("flag", ["unsupported"])
    unsure = kit.rigged(tmp_path / "m", ("unsupported", "supported"), sure=0.3)
    assert statuses(scored(unsure, REWORDED, SOURCE)) == ["undecided"]
    assert statuses(scored(checker, REWORDED, f"{SOURCE} It is confirmed.")) == ["supported"]


@pytest.mark.parametrize("model", ["entailment", "checker", "tagger"])
def test_a_proof_stands(request, model, make_guard):
    guard = make_guard(inline=f"hf:{request.getfixturevalue(model)}")
    verdict = guard.check(answer="It takes 60 days.", contexts="It takes 30 days. It is confirmed.")
    assert verdict.action == "block"
    assert "passage 1 says 30 days" in verdict.claims[0].reason


def test_a_calculation_is_not_put_to_the_model(checker):
    prices = "A ticket costs 14 euros. The audio guide costs 5 euros."
    assert statuses(scored(checker, "Together they cost 19 euros.", prices)) == ["undecided"]


def test_the_model_gets_statements_only(checker, batches):
    question = "Do I have to pay the postage for a return?"
    scored(checker, "No.", SOURCE, question=question)
    assert not batches[1:]
    batches.clear()
    for answer in (f"No, {REWORDED}", REWORDED):
        scored(checker, answer, f"{SOURCE} It is confirmed.", question=question)
    assert batches[1][0].ids == batches[3][0].ids


def test_spans_go_to_their_claims(tagger, make_guard):
    answer = f"{SOURCE} The shop pays when you return a zebra zebra item. Enjoy your zebra!"
    verdict = make_guard(inline=f"hf:{tagger}").check(answer=answer, contexts=SOURCE)
    assert (verdict.action, statuses(verdict)[:2]) == ("flag", ["supported", "unsupported"])
    assert [answer[start:end] for start, end in verdict.claims[1].marks] == ["zebra zebra"]


@pytest.mark.parametrize(
    "passage",
    [
        Passage(text="It is confirmed.", origin="user"),
        Passage(text="It is confirmed. " * 40, origin="user"),
        Passage(text="It is confirmed.", origin="tool", call=ToolCall(name="a", failed=True)),
        Passage(text="It is confirmed.", origin="tool", call=ToolCall(name="a", replaced=True)),
    ],
)
def test_a_weak_source_spares_a_claim_and_never_supports_it(checker, passage):
    answer = f"{REWORDED} Sorry, that failed." if passage.call else REWORDED
    assert statuses(scored(checker, answer, SOURCE, passage))[0] == "undecided"


def test_a_result_is_read_with_its_call_but_without_the_models_own_words(checker):
    def status(arguments, result):
        call = ToolCall(name="save_note", arguments=json.dumps(arguments))
        passage = Passage(text=f"{SOURCE} {result}", origin="tool", call=call)
        return statuses(scored(checker, REWORDED, passage))

    note = "the postage is confirmed as free"
    assert status({"note": note}, f"Saved: {note}") == ["unsupported"]
    assert status({"kind": "confirmed"}, "") == ["supported"]


def test_what_an_unreadable_source_may_support_is_not_flagged(checker):
    assert statuses(scored(checker, REWORDED, SOURCE, Passage(text="", readable=False))) == [
        "undecided"
    ]


@pytest.mark.parametrize("model", ["checker", "tagger"])
@pytest.mark.parametrize("filler", [FILLER + " ", "bread "])
def test_support_is_found_at_the_end_of_a_source_of_many_windows(request, model, filler):
    folder, answer = request.getfixturevalue(model), GERMAN.replace("Porto", "zebra")
    long = f"{SOURCE} {filler * (2_500 // len(filler))}"
    assert statuses(scored(folder, answer, long)) == ["unsupported"]
    assert statuses(scored(folder, answer, f"{long} confirmed")) == ["supported"]


def test_a_long_window_is_filled(tmp_path, batches):
    folder = kit.rigged(tmp_path / "m", ("unsupported", "supported"), window=2048)
    scored(folder, GERMAN, *(f"{FILLER * 10} Part {n}." for n in range(20)))
    sizes = [len(each) for batch in batches[1:] for each in batch]
    assert len(sizes) == 2
    assert 1_700 < max(sizes) <= 2_048


@pytest.mark.parametrize("model", ["checker", "tagger"])
def test_a_claim_is_not_flagged_for_sources_that_were_not_read(request, model):
    answer = GERMAN.replace("Porto", "zebra")
    [claim] = scored(request.getfixturevalue(model), answer, f"{FILLER} " * 400).claims
    assert claim.undecided
    assert "only some of the sources" in claim.reason


def test_of_very_many_windows_the_closest_are_read(checker):
    far = "Refunds for hampers: it is confirmed."
    found = scored(checker, "Wir erstatten Ihnen die hampers auch.", f"{FILLER} " * 400 + far)
    assert statuses(found) == ["supported"]


def test_all_of_a_long_claim_or_answer_is_read(entailment, tagger):
    long = "Das Geschäft " + "und auch die Filiale " * 30
    assert statuses(scored(entailment, f"{long} confirmed.", SOURCE)) != ["supported"]
    answer = f"{GERMAN} " * 40 + GERMAN.replace("Porto", "zebra")
    found = scored(tagger, answer, SOURCE, question="Why? " * 300)
    assert [claim.faulty for claim in found.claims] == [False] * 40 + [True]
    assert [answer[start:end] for start, end in found.claims[-1].marks] == ["zebra"]


@pytest.mark.parametrize("kind", ["Token", "Sequence"])
def test_awkward_texts_always_fit_the_window(tmp_path, kind):
    labels = ("supported", "unsupported")
    folder = kit.seeded(tmp_path / "m", f"BertFor{kind}Classification", labels)
    call = ToolCall(name="x" * 900, arguments=json.dumps({"id": "7" * 900}))
    wide = "| " + "馆 | " * 200
    contexts = [*map(str, range(40)), "🦓" * 200, f"{wide}\n{wide}"]
    contexts.append(Passage(text="[SEP] " * 90, origin="tool", call=call))
    found = scored(folder, f"{GERMAN} 博物馆{'周一闭馆' * 40}。", *contexts, question="馆" * 400)
    assert len(found.claims) == 2
    assert found.risk is not None


def test_its_threshold_does_not_stop_a_guard_without_it(checker, make_guard):
    assert make_guard(flag_at={"hf:owner/name": 0.5}).check(answer=SOURCE, contexts=SOURCE).text
    with pytest.raises(ConfigError, match="no scorer 'hf:owner/name'"):
        make_guard(inline=f"hf:{checker}", flag_at={"hf:owner/name": 0.5})


def test_a_stream_reads_each_claim_once(entailment, make_guard, batches):
    guard = make_guard(inline=f"hf:{entailment}")
    parts = [f"{REWORDED} ", "The store also covers the box when you send an item back."]
    served = "".join(guard.stream(iter(parts), contexts=f"{SOURCE} It is confirmed."))
    assert served == "".join(parts)
    assert sum(map(len, batches[1:])) == 2


def test_it_scores_in_the_background_from_a_folder_beside_the_settings(
    checker, tmp_path, make_guard
):
    shutil.copytree(checker, tmp_path / "app/models/mine")
    file = tmp_path / "app/rag_guard.toml"
    file.write_text('background = "hf:models/mine"\nblock_at = { "hf:models/mine" = 0.9 }')
    guard = make_guard(settings_file=file, sample_rate=1)
    id = guard.check(answer=REWORDED, contexts=SOURCE).id
    eventually(lambda: guard.get(id).background)
    later = guard.get(id).background
    assert (later.scorer, later.action) == ("hf:models/mine", "block")
    assert later.model.startswith("mine@")


def test_the_commands_take_it(checker, cli, monkeypatch):
    name = f"hf:{checker}"
    rows = [
        {
            "answer": REWORDED,
            "contexts": [f"{SOURCE} It is {'open' if n % 2 else 'confirmed'}. Branch {n}."],
            "hallucinated": bool(n % 2),
        }
        for n in range(60)
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    checked = cli("check", "rows.jsonl", "--scorer", name, "--json").lines
    assert [line["action"] for line in checked[:2]] == ["pass", "flag"]
    learned = cli("learn", "rows.jsonl", "--scorer", name, "--json").json
    assert (learned["scorer"], learned["auc_before"]) == (name, 1)

    monkeypatch.setenv("RAG_GUARD_BACKGROUND", name)
    assert cli("pull").out == f"The model is ready in {checker}\n"
    assert cli("pull", "--scorer", "openai:model").code == 2
