"""Reads the question, the history and the evidence from the messages that a model was sent.

It knows the shapes of OpenAI, Anthropic, LangChain and LlamaIndex, and imports none of them.
"""

from rag_guard.check.evidence.blocks import get, text_of
from rag_guard.check.evidence.reader import ROLES, Conversation, listed, read, role_of

__all__ = ["ROLES", "Conversation", "get", "listed", "read", "role_of", "text_of"]
