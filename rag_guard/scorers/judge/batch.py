"""Takes the judge's calls through OpenAI's batch files, which cost half."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rag_guard.errors import InputError
from rag_guard.scorers.judge.endpoint import completion_of
from rag_guard.scorers.judge.transport import Completion, Failure, JudgeError

AWAITED = "the judge's reply is awaited from a batch"


class Batch:
    """Answers calls from the output files of earlier batches, and collects the other calls."""

    def __init__(self, replies: Iterable[Path] = ()) -> None:
        self.requests: dict[str, dict[str, Any]] = {}
        """The lines of the next batch's input file, by their id."""
        self.failed: dict[str, str] = {}
        """Why some of them are asked again."""
        self._replies: dict[str, Mapping[str, Any]] = {}
        for path in replies:
            self._read(path)

    @staticmethod
    def id_of(body: Mapping[str, Any], repeat: int) -> str:
        """A hash of the request, so that no reply is taken for that of other texts."""
        return hashlib.sha256(json.dumps([body, repeat], sort_keys=True).encode()).hexdigest()[:32]

    def reply(self, body: Mapping[str, Any], repeat: int) -> Completion | None:
        id = self.id_of(body, repeat)
        if (response := self._replies.get(id)) is None:
            return None
        if (status := response.get("status_code", 500)) == 200:
            return completion_of(json.dumps(response.get("body")))
        failure = Failure.of_status(status, response.get("body"), {})
        raise JudgeError(failure.cause, failure.retryable)

    def ask(self, body: Mapping[str, Any], repeat: int, failure: JudgeError | None) -> JudgeError:
        id = self.id_of(body, repeat)
        request = {"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body}
        self.requests[id] = request
        if failure:
            self.failed[id] = failure.cause
        return JudgeError(AWAITED, retryable=True)

    def _read(self, path: Path) -> None:
        try:
            lines = path.read_text("utf-8-sig").split("\n")
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise InputError(f"cannot read {path}: {cause}") from None
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    row = json.loads(line)
                    # A request that expired has no response. A later file outranks an earlier one.
                    if response := row["response"]:
                        status = int(response["status_code"])
                        self._replies[row["custom_id"]] = {**response, "status_code": status}
            except (ValueError, KeyError, TypeError):
                raise InputError(
                    f"{path}, line {number}: this is not a batch's output, whose lines are JSON "
                    "with custom_id and response"
                ) from None
