"""The transport for OpenAI-compatible endpoints, through the openai SDK. It trusts no reply."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, SecretStr, ValidationError

from rag_guard._util.threads import ForkSafe
from rag_guard.errors import ConfigError
from rag_guard.scorers.judge.ledger import Usage
from rag_guard.scorers.judge.transport import GARBLED, Completion, JudgeError, Prompt

if TYPE_CHECKING:
    from openai import OpenAI

T = TypeVar("T", bound=BaseModel)

_MAX_REPLY_BYTES = 20_000_000
_OURS = ("model", "messages", "stream", "n")
_OF_THE_SDK = ("extra_body", "extra_headers", "extra_query", "timeout")


class Endpoint(ForkSafe):
    """The user's client, or else one made from `OPENAI_API_KEY` and `OPENAI_BASE_URL`."""

    def __init__(self, model: str, client: OpenAI | None, options: Mapping[str, Any]) -> None:
        if not isinstance(model, str) or not model.strip():
            raise ConfigError('the judge needs the name of a model, as in "openai:<model>"')
        self.model, self._options = model.strip(), _checked(options)
        _check_release()
        self._given = client
        self._key = SecretStr(os.environ.get("OPENAI_API_KEY", "").strip())
        self._url = os.environ.get("OPENAI_BASE_URL", "").strip() or "https://api.openai.com/v1"
        if client is not None:
            _check_client(client)
        elif not self._key:
            raise ConfigError(
                "the judge needs a key: set OPENAI_API_KEY (to anything, for a server that takes "
                "none), or give Judge a client"
            )
        elif not self._url.lower().startswith(("http://", "https://")):
            raise ConfigError("OPENAI_BASE_URL must start with http:// or https://")
        super().__init__()

    def _reset(self) -> None:
        # A forked child that shared the parent's connections could read the parent's replies.
        self._lock = threading.Lock()
        self._client: OpenAI | None = None

    def load(self) -> OpenAI:
        """The SDK's client. The first call imports the SDK, which takes about a second."""
        with self._lock:
            if self._client is None:
                from openai import OpenAI

                key = self._key.get_secret_value()
                client = self._given or OpenAI(api_key=key, base_url=self._url)
                client = client.with_options(max_retries=0)
                # These import their modules when first read.
                _ = client.chat.completions.with_streaming_response, client.embeddings
                self._client = client
            return self._client

    @property
    def options(self) -> Mapping[str, Any]:
        return {
            **self._options,
            "base_url": str(self._given.base_url if self._given else self._url),
        }

    def body(self, messages: Prompt, shape: type[BaseModel] | None) -> dict[str, Any]:
        body: dict[str, Any] = {}
        if shape:
            if "response_format" in self._options:
                raise NotImplementedError
            form = {"name": "reply", "strict": True, "schema": _strict_schema(shape)}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        # Other endpoints may reject a field that they do not know.
        if self.load().base_url.host.endswith("api.openai.com"):
            body["store"] = False
        body |= {**self._options, "model": self.model, "messages": messages}
        return {name: value for name, value in body.items() if value is not None}

    def complete(
        self, messages: Prompt, shape: type[BaseModel] | None, timeout: float
    ) -> Completion:
        body = self.body(messages, shape)
        named = {name: body.pop(name) for name in ("model", "messages")}
        return completion_of(_post(self.load().chat.completions, timeout, **named, extra_body=body))

    def embed(self, model: str, texts: Sequence[str], timeout: float) -> Completion:
        """The vectors, as JSON text."""
        arguments = {"model": model, "input": texts, "encoding_format": "float"}
        reply = _post(self.load().embeddings, timeout, **arguments)
        rows = [r.embedding for r in sorted(parsed(_Vectors, reply).data, key=lambda r: r.index)]
        if len(rows) != len(texts) or len(set(map(len, rows))) != 1 or not all(map(any, rows)):
            raise JudgeError(GARBLED, retryable=True)
        usage = _usage(reply)
        return Completion(json.dumps(rows), usage=usage and Usage(embedding=usage.input))


class _Tokens(BaseModel):
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt = 0
    total_tokens: NonNegativeInt = 0


class _Billed(BaseModel):
    usage: _Tokens


class _Part(BaseModel):
    type: str = "text"
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice]


class _Vector(BaseModel):
    index: int = 0
    embedding: list[FiniteFloat]


class _Vectors(BaseModel):
    data: list[_Vector]


def parsed(shape: type[T], text: str | bytes) -> T:
    try:
        return shape.model_validate_json(text)
    except ValidationError:
        pass  # Its message quotes the reply, so it must not become the next error's context.
    raise JudgeError(GARBLED, retryable=True)


def completion_of(reply: str | bytes) -> Completion:
    choices = parsed(_Completion, reply).choices
    if not choices:
        raise JudgeError(GARBLED, retryable=True)
    message, text = choices[0].message, choices[0].message.content or ""
    if not isinstance(text, str):
        text = "".join(part.text for part in text if part.type == "text")
    finish = "refusal" if message.refusal else choices[0].finish_reason
    return Completion(text, finish, _usage(reply))


def _usage(reply: str | bytes) -> Usage | None:
    try:
        usage = parsed(_Billed, reply).usage
    except JudgeError:
        return None
    # Some endpoints count reasoning only in the total.
    written = max(usage.completion_tokens, usage.total_tokens - usage.prompt_tokens)
    return Usage(usage.prompt_tokens, written) if usage.prompt_tokens else None


def _post(resource: Any, timeout: float, **arguments: Any) -> bytes:
    """The SDK's timeout holds for each read, so a slow drip would outlast it."""
    ends_at, reply = time.monotonic() + timeout, bytearray()
    with resource.with_streaming_response.create(**arguments, timeout=timeout) as response:
        for chunk in response.iter_bytes():
            reply += chunk
            if time.monotonic() > ends_at:
                raise TimeoutError
            if len(reply) > _MAX_REPLY_BYTES:
                raise JudgeError("the judge's reply is too large")
    return bytes(reply)


@lru_cache(maxsize=64)
def _strict_schema(shape: type[BaseModel]) -> object:
    from openai import pydantic_function_tool

    return pydantic_function_tool(shape)["function"]["parameters"]


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in _OURS:
        if name in options:
            raise ConfigError(f"options: the judge sets {name} itself")
    for name in _OF_THE_SDK:
        if name in options:
            raise ConfigError(
                f"options: {name} is an argument of the SDK. Give the request's fields directly, "
                "and set headers on the client"
            )
    for name in ("max_tokens", "max_completion_tokens"):
        if not isinstance(options.get(name), int | None):
            raise ConfigError(f"options: {name} must be a whole number")
    try:
        return dict(json.loads(json.dumps(dict(options), allow_nan=False)))
    except (TypeError, ValueError):
        raise ConfigError("options: give fields of the request, with JSON values") from None


def _check_release() -> None:
    installed = version("openai")
    if [int(part) for part in installed.split(".")[:2]] < [3, 4]:
        raise ConfigError(
            f"the judge needs openai 3.4 or later, since {installed} can log users' texts; "
            "run: pip install --upgrade openai"
        )


def _check_client(client: object) -> None:
    from openai import OpenAI

    if not isinstance(client, OpenAI):
        raise ConfigError(
            f"client: give an openai.OpenAI or openai.AzureOpenAI, not {type(client).__name__} "
            "(the judge runs on threads, in async applications too)"
        )
