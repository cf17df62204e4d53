"""One HTTP request through the openai SDK, which ends on time and fails with a fixed cause."""

from __future__ import annotations

import contextvars
import os
import threading
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import SecretStr

from rag_guard._util.threads import ForkSafe, Pool
from rag_guard.errors import ConfigError
from rag_guard.scorers.judge.failure import FILTERED, LATE

if TYPE_CHECKING:
    from openai import APIStatusError, OpenAI

Operation = Literal["chat", "embeddings"]

_MAX_REPLY_BYTES = 20_000_000
_BY_CODE = {
    "insufficient_quota": "the judge's account is out of credit",
    "context_length_exceeded": "the prompt is too long for the judge's model; lower max_chars",
    "content_filter": FILTERED,
}
_BY_STATUS = {
    401: "the judge's endpoint refused the key",
    403: "the judge's endpoint denied access",
    404: "the judge's endpoint does not know the model or the path",
    429: "the judge's endpoint is limiting the rate",
}


class Failure(NamedTuple):
    """A request that brought no reply."""

    cause: str
    retryable: bool = False
    retry_after: float | None = None
    billed: bool = False
    """Whether the model may have run all the same."""


class Endpoint(ForkSafe):
    """The user's client, or else one made from `OPENAI_API_KEY` and `OPENAI_BASE_URL`."""

    def __init__(self, client: OpenAI | None) -> None:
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
        self._threads = Pool("judge", 256)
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

    def post(
        self, operation: Operation, body: Mapping[str, Any], ends_at: float
    ) -> bytes | Failure:
        """The body of the reply.

        The SDK's timeout holds for each read, so a slow drip outlasts it: hence the thread.
        Its empty context keeps the call out of the application's callbacks, streams and traces.
        """
        future = contextvars.Context().run(
            self._threads.submit, self._post, operation, body, ends_at
        )
        try:
            return future.result(ends_at - time.monotonic())
        except TimeoutError:
            return Failure(LATE, retryable=True, billed=not future.cancel())

    def _post(
        self, operation: Operation, body: Mapping[str, Any], ends_at: float
    ) -> bytes | Failure:
        # Failures are returned, not raised: the SDK's errors quote the key and the texts.
        import openai

        client = self.load()
        resource: Any = client.chat.completions if operation == "chat" else client.embeddings
        named = {name: body[name] for name in ("model", "messages", "input") if name in body}
        if operation == "embeddings":
            named["encoding_format"] = "float"
        reply: bytearray | None = None
        try:
            with resource.with_streaming_response.create(
                **named,
                extra_body={name: value for name, value in body.items() if name not in named},
                timeout=max(ends_at - time.monotonic(), 0.001),
            ) as response:
                reply = bytearray()
                for chunk in response.iter_bytes():
                    reply += chunk
                    if time.monotonic() > ends_at:
                        return Failure(LATE, retryable=True, billed=True)
                    if len(reply) > _MAX_REPLY_BYTES:
                        return Failure("the judge's reply is too large", billed=True)
            return bytes(reply)
        except openai.APIStatusError as error:
            return _refusal(error)
        except openai.APITimeoutError:
            return Failure(LATE, retryable=True, billed=True)
        except openai.APIConnectionError:
            return Failure("the judge's endpoint cannot be reached", retryable=True)
        except Exception as error:
            if reply is None:
                return Failure(f"the judge's client raised {type(error).__name__}", retryable=True)
            cause = LATE if time.monotonic() >= ends_at else "the judge's connection broke"
            return Failure(cause, retryable=True, billed=True)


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


def _refusal(error: APIStatusError) -> Failure:
    status = error.status_code
    if cause := _BY_CODE.get(str(error.code)):
        return Failure(f"{cause} (HTTP {status})")
    retryable = status in (408, 409, 429) or status >= 500
    other = "the judge's endpoint " + ("failed" if retryable else "rejected the request")
    cause = f"{_BY_STATUS.get(status, other)} (HTTP {status})"
    return Failure(cause, retryable, _retry_after(error.response.headers))


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
        if seconds >= 0:
            return seconds
    return None
