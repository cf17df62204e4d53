"""Pure functions over text: sentences, claims, typed values and evidence."""

from rag_guard.text.language import detect_language
from rag_guard.text.segmentation import sentences

__all__ = ["detect_language", "sentences"]
