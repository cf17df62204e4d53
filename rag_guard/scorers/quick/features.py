"""The checks, and the features that each has a fitted weight for.

Mypy rejects a name that is not declared here, and `validate` rejects weights or priors that differ
from the declarations. Checks share the code that measures some features, such as `coverage`; one
that is not in a check's own list does not count in it.

The names are part of `weights.json`, so renaming one changes the scorer's version.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, get_args

# fmt: off
Check = Literal[
    "missing_value", "misplaced_value", "stale_value", "promise", "measure", "schedule",
    "missing_identifier", "missing_name", "misplaced_name", "negation", "field", "opposite",
    "verdict", "invention", "overreach", "action", "failed_action", "ignored_failure",
    "invention_at_length", "no_sources",
]
Scale = Literal[
    "link", "duty", "bound", "order", "extent", "period", "opposite", "condition", "particle",
    "price",
]
"""The kinds of opposites that the tables of the languages list."""

# A number, date or time that no source has.
_MissingValueFeature = Literal[
    "alternative_fit", "alternative_unclaimed", "anchors", "bad_sum", "best_alternative_fit",
    "calendar", "calls_for_sums", "derived_by_luck", "derived_from_both", "derived_from_nearby",
    "derived_from_stated", "derived_in_two_steps", "derived_total", "derived_unasked", "echoed",
    "false_premise", "hedged", "identifier", "in_cell", "like_a_code", "likely_subject", "loose",
    "meets_limit", "near_miss", "on_records", "operands", "plain", "rounds_an_alternative",
    "scaled_field", "short", "small", "spelled", "stands_in", "translated", "weekday", "calculates",
    "coverage", "length", "long_passage", "new_pairs", "not_english", "reworded",
]

# A value that the sources have, but seem to say of something else.
_MisplacedValueFeature = Literal[
    "adrift", "alternative", "alternative_unclaimed", "alternative_unspoken", "anchors",
    "asked_of_match", "behind", "belongs", "best_alternative_fit", "calendar", "derived_by_luck",
    "derived_from_both", "derived_from_nearby", "derived_from_stated", "derived_in_two_steps",
    "derived_total", "derived_unasked", "echoed", "echoed_alone", "for_match", "hedged",
    "held_margin", "identifier", "in_best_unit", "in_cell", "margin", "margin_of_used",
    "match_unclaimed", "matches", "meets_limit", "on_records", "other_record", "other_row",
    "other_spelling", "own_row", "plain", "repeated", "row_distance", "same_unit", "short", "small",
    "spelled", "superseded", "taken_by_name", "calculates", "coverage", "length", "long_passage",
    "new_pairs", "reworded",
]

# A value that only a replaced result has.
_StaleValueFeature = Literal["current_too", "gives_update", "alternative", "small"]

# An amount that is granted although only the user named it.
_PromiseFeature = Literal["reported"]

# A right number that counts another thing than in the source.
_MeasureFeature = Literal[
    "added_rate", "asked", "both_rates", "from_elsewhere", "in_best_unit", "our_period",
    "period_elsewhere", "rarity", "their_period", "word_for_unit", "coverage", "long_passage",
    "new_pairs", "others_reworded", "reworded",
]

# Hours that differ from those of that day.
_ScheduleFeature = Literal["day_listed", "others_reworded"]

# A contact, link or piece of code that no source has.
_MissingIdentifierFeature = Literal[
    "alternative", "asked", "bare_name", "code_block", "contact", "file_name", "is_id",
    "known_parts", "measure", "option", "parameter", "parts_of_a_phone", "several_parts",
    "used_again", "others_reworded",
]

# A name that no source has.
_MissingNameFeature = Literal[
    "abbreviated", "abbreviation", "absent_words", "alternative_fit", "alternative_opens",
    "alternative_rarity", "anchors", "capital_nouns", "heading", "in_label", "only_change", "opens",
    "partly_in_evidence", "rarity", "replaces", "same_shape", "several_words", "short",
    "unknown_word", "wholly_unseen", "coverage", "length", "long_passage", "new_pairs", "non_claim",
    "not_english", "others_reworded", "reworded",
]

# A name that stands where the source has another.
_MisplacedNameFeature = Literal[
    "adrift", "alternative_opens", "alternative_rarity", "alternative_unclaimed", "anchors",
    "asked_of_alternative", "asked_of_match", "bare_in_best_unit", "belongs", "capital_nouns",
    "common_noun", "echoed", "fit", "for_match", "frequent", "held_margin", "in_label", "margin",
    "match_unclaimed", "named_in_best_unit", "opens", "opens_passage", "same_shape", "same_unit",
    "several_words", "short", "coverage", "length", "long_passage", "new_pairs", "others_reworded",
    "reworded",
]

# A "not" that was added or dropped.
_NegationFeature = Literal[
    "added", "conditional", "denial_covered", "denied_elsewhere", "fit", "flatly", "in_best_unit",
    "margin", "mirrored", "negative_word", "other_words", "plain_covered", "restricted", "shared",
    "short", "spliced", "subject_shared", "target_shared", "targets_shared", "with_for_without",
    "without", "coverage", "length", "long_passage", "new_pairs", "reworded",
]

# A claim against a field that is true, false or null.
_FieldFeature = Literal[
    "denied", "denied_from_afar", "in_evidence", "null_of_a_tool", "one_of_many", "other_key",
    "rests_on_prose", "said_elsewhere", "says_true", "new_pairs", "others_reworded", "reworded",
]

# A word turned into its opposite.
_OppositeFeature = Literal[
    "advice", "also_given", "alternative_fit", "alternative_unclaimed", "anchors",
    "asked_of_alternative", "asked_of_match", "both_denied", "both_said", "choices",
    "clearest_word", "denied", "for_match", "in_best_unit", "margin", "match_unclaimed",
    "neighbours", "never_given", "only_change", "same_value", "sides_swapped", "timing", "weakened",
    "coverage", "length", "long_passage", "new_pairs", "others_reworded", "reworded", Scale,
]

# An opening "yes" or "no" that the sources do not bear out.
_VerdictFeature = Literal[
    "continued", "drops_denial", "explained", "false_premise", "mirrored", "negative_question",
    "no", "no_against", "no_for", "no_margin", "no_to_a_denial", "no_to_unknown", "qualified",
    "yes", "yes_against", "yes_for", "yes_margin", "yes_to_a_denial", "yes_to_a_strange_name",
    "yes_to_a_stranger", "yes_to_unknown", "coverage", "others_reworded",
]

# Words that the sources lack. Long claims have weights of their own.
_InventionFeature = Literal[
    "advice", "after_refusal", "brief_on_records", "chatty", "concludes", "conditional",
    "confirmed_values", "denies", "denies_the_unknown", "explains_verdict", "fragment",
    "groundless_and_unseen", "has_code", "has_unseen_value", "inferred_values", "item", "jumbled",
    "lead_in", "left_over", "many_new_pairs", "mostly_unseen", "no_evidence", "of_speaker",
    "on_records", "only_echoed", "only_scattered", "opens_answer", "outside_best_unit",
    "rare_words", "replaces", "replaces_field", "scattered", "scattered_share", "short_and_unseen",
    "stitched", "terse_and_unseen", "unknown_words", "unseen_cause", "unseen_in_clause",
    "unseen_quote", "unseen_run", "unseen_share", "unspaced", "vague", "calculates", "length",
    "long_passage", "new_pairs", "non_claim", "not_english", "others_reworded",
]

# An "any" or "always" that the evidence lacks.
_OverreachFeature = Literal[
    "before_value", "conditional", "denied", "dropped", "elsewhere", "evidence_denies",
    "on_records", "sweeping", "coverage", "length",
]

# A reported action that no call accounts for.
_ActionFeature = Literal[
    "after_failure", "fit", "in_result", "named", "no_change", "only_look_ups", "other_value",
    "plural", "surplus",
]

# A reported action whose call failed.
_FailedActionFeature = Literal["admitted"]

# An answer that passes over a failed last call.
_IgnoredFailureFeature = Literal["acts", "only_call"]

Feature = Literal[
    _MissingValueFeature, _MisplacedValueFeature, _StaleValueFeature, _PromiseFeature,
    _MeasureFeature, _ScheduleFeature, _MissingIdentifierFeature, _MissingNameFeature,
    _MisplacedNameFeature, _NegationFeature, _FieldFeature, _OppositeFeature, _VerdictFeature,
    _InventionFeature, _OverreachFeature, _ActionFeature, _FailedActionFeature,
    _IgnoredFailureFeature,
    "instructed",  # Has no weight: it chooses between the two sets of weights.
]
# fmt: on
Features = dict[Feature, float]

DECLARED: dict[Check, tuple[Feature, ...]] = {
    "missing_value": get_args(_MissingValueFeature),
    "misplaced_value": get_args(_MisplacedValueFeature),
    "stale_value": get_args(_StaleValueFeature),
    "promise": get_args(_PromiseFeature),
    "measure": get_args(_MeasureFeature),
    "schedule": get_args(_ScheduleFeature),
    "missing_identifier": get_args(_MissingIdentifierFeature),
    "missing_name": get_args(_MissingNameFeature),
    "misplaced_name": get_args(_MisplacedNameFeature),
    "negation": get_args(_NegationFeature),
    "field": get_args(_FieldFeature),
    "opposite": get_args(_OppositeFeature),
    "verdict": get_args(_VerdictFeature),
    "invention": get_args(_InventionFeature),
    "overreach": get_args(_OverreachFeature),
    "action": get_args(_ActionFeature),
    "failed_action": get_args(_FailedActionFeature),
    "ignored_failure": get_args(_IgnoredFailureFeature),
    "invention_at_length": get_args(_InventionFeature),
    "no_sources": (),
}


def validate(weights: Mapping[str, Mapping[str, float]], origin: str) -> None:
    """Raise `ValueError` unless each check has a bias, and one weight for each of its features."""
    declared = {f"{check}.{name}" for check, names in DECLARED.items() for name in ("bias", *names)}
    given = {f"{check}.{name}" for check, names in weights.items() for name in names}
    if unknown := given - declared:
        raise ValueError(f"{origin} has undeclared features: {', '.join(sorted(unknown))}")
    if missing := declared - given:
        raise ValueError(f"{origin} lacks declared features: {', '.join(sorted(missing))}")


def saturated(amount: float, most: float) -> float:
    """`amount` as a feature from 0 to 1, which stops growing at `most`."""
    return min(amount, most) / most
