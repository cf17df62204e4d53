"""What a model's inputs and labels mean, as far as its config and its name tell."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rag_guard.scorers.local.hub import ModelError

Meaning = Literal["supported", "neutral", "contradicted", "unsupported"]
Logits = NDArray[np.float64]

_NAMES: dict[Meaning, str] = {
    "supported": "entail(ment|ed|s)?|support(ed|s)?|consistent|faithful|grounded|factual",
    "neutral": "neutral|notenoughinfo(rmation)?|nei",
    "contradicted": "contradict(ion|ed|s)?|refute[sd]",
    "unsupported": "hallucinat(ed|ion)|inconsistent"
    "|(not|non|un)(entail(ment|ed)|supported|consistent|faithful|grounded|factual)",
}
_UNNAMED = re.compile(r"(label)?\d+")
_THREE_WAY = ["contradicted", "neutral", "supported"]

# These models were trained on one text in a fixed form, and 1 is their label for support.
_FACT_CHECKERS = {
    "minicheck": "{sources}{eos}{claim}",
    "factcg": "{sources}\n\nChoose your answer: based on the paragraph above can we conclude that "
    '"{claim}"?\n\nOPTIONS:\n- Yes\n- No\nI think the answer is ',
}
# The forms of RAGTruth's prompts, which LettuceDetect's models were trained on.
_QUESTION = (
    "Briefly answer the following question:\n{question}\nBear in mind that your response should "
    "be strictly based on the following {count} passages:\n{passages}\nIn case the passages do not "
    "contain the necessary information to answer the question, please reply with: "
    '"Unable to answer based on given passages."\noutput:'
)
_SUMMARY = "Summarize the following text:\n{passages}\noutput:"


class Convention(NamedTuple):
    """How one model is asked, and understood."""

    by_token: bool
    labels: tuple[Meaning, ...]
    detects: bool
    """Whether it was trained to find unsupported claims, and not for entailment."""
    template: str | None = None
    """For a model that takes the sources and the claim as one text."""

    def odds(self, logits: Logits, meaning: Meaning) -> Logits:
        """The log odds of a label, over the last axis."""
        index = self.labels.index(meaning)
        others = np.logaddexp.reduce(np.delete(logits, index, axis=-1), axis=-1)
        return np.asarray(logits[..., index] - others)


def convention_of(
    title: str, config: Mapping[str, Any], built_in: Callable[[str], bool]
) -> Convention:
    """Raises `ModelError` for a model that is no detector, or whose labels could mean anything.

    `built_in` tells whether transformers has a class of that name.
    """
    architecture = str(next(iter(config.get("architectures") or ()), ""))
    # Some models name their own code although transformers has since taken them in.
    if "auto_map" in config and not built_in(architecture):
        raise ModelError(
            f"{title} needs remote code, which rag-guard never runs. "
            "If you trust that code, call it from a scorer of your own."
        )
    by_token = architecture.endswith("ForTokenClassification")
    if not (by_token or architecture.endswith("ForSequenceClassification")):
        raise ModelError(
            f"{title} is neither a sequence classifier nor a token classifier: "
            f"its architecture is {architecture or 'not named'}"
        )
    names = _label_names(title, config)
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    family = next((each for each in _FACT_CHECKERS if each in title.lower()), None)
    template = _FACT_CHECKERS[family] if family and len(names) == 2 and not by_token else None
    if len(names) == 2 and all(map(_UNNAMED.fullmatch, plain)):
        if by_token:
            return Convention(by_token, ("supported", "unsupported"), True)
        if template:
            return Convention(by_token, ("unsupported", "supported"), True, template)

    labels = [m for name in plain for m, known in _NAMES.items() if re.fullmatch(known, name)]
    if len(labels) == len(names) == 2 and labels.count("supported") == 1:
        detects = by_token or bool(template) or not any("entail" in name for name in plain)
        two = tuple[Meaning, ...](m if m == "supported" else "unsupported" for m in labels)
        return Convention(by_token, two, detects, template)
    if len(names) == 3 and sorted(labels) == _THREE_WAY and not by_token:
        return Convention(by_token, tuple(labels), False)
    raise ModelError(
        f"the labels of {title} ({', '.join(names[:9])}) do not say which one means supported. "
        'Save it in a folder, and set id2label in its config.json to "supported" and '
        '"unsupported", or to "entailment", "neutral" and "contradiction", in the right order.'
    )


def prompt(question: str, passages: Sequence[str]) -> str:
    """What a token classifier reads before the answer."""
    numbered = "\n".join(f"passage {n}: {text}" for n, text in enumerate(passages, 1))
    form = _QUESTION if question else _SUMMARY
    return form.format(question=question, count=len(passages), passages=numbered)


def _label_names(title: str, config: Mapping[str, Any]) -> list[str]:
    # transformers leaves the default of two unnamed labels out of a config.
    given = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    try:
        return [str(given[str(index)]) for index in range(len(given))]
    except (KeyError, TypeError):
        raise ModelError(f"id2label of {title} does not number its labels from 0") from None
