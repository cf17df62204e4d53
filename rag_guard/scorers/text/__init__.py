"""Pure functions over text: sentences, claims, typed values and evidence.

A text is read in this order, and every step keeps the way back to the original's offsets:

1. `decoding` undoes escapes and entities.
2. `language` tells the language, whose tables `lexicon` loads from `languages/`.
3. `records` finds JSON and printed rows. `segmentation` cuts the rest into blocks and sentences,
   and `markup` blanks their markdown and citation marks.
4. `tokens` reads a sentence as words and `values`, with the help of `quantities` and `dates`.
5. `passages` indexes a passage by its sentences, cells and fields. `claims` reads an answer as
   statements, less the small talk and refusals that `non_claims` finds with `speech_acts`.

Of many or long passages, `selection` finds the `sections` that are worth reading in this way.
`topic` stands apart: it says how far one text is about another.
"""

from rag_guard.scorers.text.language import detect_language
from rag_guard.scorers.text.segmentation import sentences
from rag_guard.scorers.text.topic import RELEVANT, off_topic, relevance

__all__ = ["RELEVANT", "detect_language", "off_topic", "relevance", "sentences"]
