"""Pure functions over text: sentences, claims, typed values and evidence."""

from rag_guard.scorers.text.language import detect_language
from rag_guard.scorers.text.segmentation import sentences
from rag_guard.scorers.text.topic import RELEVANT, off_topic, relevance

__all__ = ["RELEVANT", "detect_language", "off_topic", "relevance", "sentences"]
