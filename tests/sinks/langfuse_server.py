"""A strict stand-in for a Langfuse server, which checks bodies with the SDK's own models.

from tests.sinks.langfuse_server import LangfuseServer

with LangfuseServer() as server:
    os.environ.update(server.variables)
    ...
    server.scores  # As stored: dicts with traceId, observationId, name, value and so on.

What it stores follows the server's source: the worker's `ingestionQueue.ts` and `IngestionService`
for scores, and the web interface's `routers/scores.ts` for annotations.
"""

import base64
import json
import re
import uuid
from collections import defaultdict
from datetime import UTC, datetime

from google.protobuf import json_format
from langfuse import api
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pydantic.alias_generators import to_camel, to_snake

from tests.sinks.loopback import Loopback, Refusal, require

PUBLIC_KEY, SECRET_KEY = "pk-lf-loopback", "sk-lf-loopback-0123456789"
BODY_CAP = 1_000_000
_IMMUTABLE = ("timestamp", "traceId", "createdAt", "environment")


class LangfuseServer(Loopback):
    """`version` 3 and 4.16 take no list of scores; 3 also lacks the newer listings."""

    def __init__(self, version=4.59):
        super().__init__()
        self.version, self.secret_key = version, SECRET_KEY
        self.ingests = version < 4.59
        """Whether it has the ingestion endpoint."""
        self.rejects = lambda score: False
        """Picks valid scores to reject all the same."""
        self.now = lambda: datetime.now(UTC)
        self.spans, self.configs, self.queues, self.items = [], [], [], []
        self.plan = "oss"
        self.events = defaultdict(dict)
        """The bucket: by score id and event id, each upload's time and score."""
        self._scores = {}

    @property
    def variables(self):
        return {
            "LANGFUSE_BASE_URL": self.url,
            "LANGFUSE_PUBLIC_KEY": PUBLIC_KEY,
            "LANGFUSE_SECRET_KEY": SECRET_KEY,
        }

    @property
    def scores(self):
        with self._lock:
            return list(self._scores.values())

    def annotate(self, item, value, name="grounded", dataType="BOOLEAN", **fields):
        """What the web interface stores when a reviewer scores `item`, or changes the score.

        A change keeps every time of the score, `updatedAt` too. Away from the queue's own page,
        `queueId` is None.
        """
        target = {"traceId": item["objectId"]}
        if item["objectType"] == "OBSERVATION":
            on_it = (s for s in self.scores if s.get("observationId") == item["objectId"])
            target = {"traceId": next(on_it)["traceId"], "observationId": item["objectId"]}
        id = f"{item['id']}-{name}"
        score = {"id": id, "name": name, "value": value, "dataType": dataType, "comment": None}
        about = {"source": "ANNOTATION", "queueId": item["queueId"], "authorUserId": "user-1"}
        with self._lock:
            first = next((s for s in self.scores if s["id"] == id), self._defaults())
            self._write(first | score | target | about | fields)

    def correct(self, item, text):
        """The field for the corrected output names no queue, even on the queue's page."""
        self.annotate(item, text, "output", "CORRECTION", queueId=None)

    def clear(self, item, name="grounded"):
        self.delete(lambda score: score["id"] == f"{item['id']}-{name}")

    def delete(self, condition):
        with self._lock:
            self._scores = {key: s for key, s in self._scores.items() if not condition(s)}

    def answer(self, request):
        token = base64.b64encode(f"{PUBLIC_KEY}:{self.secret_key}".encode()).decode()
        require(request.headers.get("authorization") == f"Basic {token}", "Invalid keys", 401)
        require(len(request.body) <= BODY_CAP, "Body exceeded 1mb limit", 413)
        require(request.path.startswith("/api/public/"), "Not found", 404)
        match request.method, request.path.split("/")[3:]:
            case "POST", ["scores"]:
                return self._post_scores(request)
            case "POST", ["ingestion"] if self.ingests:
                return self._ingest(request.json["batch"])
            case "POST", ["otel", "v1", "traces"]:
                return self._post_spans(request)
            case "GET", ["v3", "scores"] if self.version >= 4:
                return self._list_scores(request.query)
            case "GET", ["v2", "scores"] if self.version < 4.59:
                return _page([_as_v2(s) for s in self._matching(request.query)], request.query)
            case "GET", ["v2", "observations"] if self.version >= 4:
                return self._list_observations(request.query)
            case _, ["score-configs" | "annotation-queues", *_]:
                return self._review(request)
        raise Refusal(404, "Not found")

    def _post_scores(self, request):
        require(request.headers["content-type"] == "application/json", "Not JSON")
        body = request.json
        if isinstance(body, dict):
            return 200, {"id": self._add_score(body | {"timestamp": None})}
        require(self.version >= 4.59, "Invalid input: expected object, received array")
        require(body, "Too small: expected array to have >=1 items")
        errors = []
        for score in body:
            try:
                self._add_score(score)
            except (Refusal, ValueError) as error:
                errors.append({"message": getattr(error, "message", str(error))})
        if not errors:
            return 202, {"message": "Accepted"}
        return 207, {"accepted": len(body) - len(errors), "rejected": len(errors), "errors": errors}

    def _ingest(self, events):
        reply = {"successes": [], "errors": []}
        for event in events:
            try:
                require(event["type"] == "score-create", "Only scores are taken here")
                if event["id"] not in self.events[event["body"].get("id")]:
                    self._add_score(event["body"] | {"timestamp": event["timestamp"]}, event["id"])
            except Refusal as error:
                reply["errors"].append({"id": event["id"], "status": 400, "message": error.message})
            else:
                reply["successes"].append({"id": event["id"], "status": 201})
        return 207, reply

    def _add_score(self, given, event=None):
        body = _checked(api.CreateScoreRequest, given)
        targets = [name for name in ("traceId", "sessionId", "datasetRunId") if body.get(name)]
        require(len(targets) == 1, "Provide exactly one of traceId, sessionId or datasetRunId")
        require("traceId" in body or "observationId" not in body, "observationId needs traceId")
        value = body["value"]
        kind = body.setdefault("dataType", "CATEGORICAL" if type(value) is str else "NUMERIC")
        types = (int, float) if kind in ("NUMERIC", "BOOLEAN") else (str,)
        require(type(value) in types, f"The value does not fit {kind}")
        require(kind != "BOOLEAN" or value in (0, 1), "A boolean value must be 0 or 1")
        require(kind != "TEXT" or 1 <= len(value) <= 500, "Text has 1 to 500 characters")
        environment = body.get("environment", "default")
        require(re.fullmatch(r"(?!langfuse)[a-z0-9_-]{1,40}", environment), "Bad environment")
        if "timestamp" in body:
            require(datetime.fromisoformat(body["timestamp"]).tzinfo, "No timezone offset")
        require(body["name"] and not self.rejects(body), f"Rejected: {json.dumps(body)}")
        # A null overwrites, and a field that is left out does not.
        score = {"id": str(uuid.uuid4()), **self._defaults(), **body}
        score |= {"comment": given["comment"]} if "comment" in given else {}
        self.events[score["id"]][event or str(uuid.uuid4())] = self.now(), score
        self._merge(score["id"])
        return score["id"]

    def _merge(self, id):
        """Fold all of a score's events, by their timestamps, into the row that is found."""
        listed = [event for _, event in sorted(self.events[id].items())]
        if self.version >= 4.59:  # By the time of upload, which a bucket gives in seconds.
            listed.sort(key=lambda event: event[0].replace(microsecond=0))
        else:  # The comparison turns a tie around.
            listed.reverse()
        versions = sorted((score for _, score in listed), key=_time)
        day, name = _time(versions[0]).date(), versions[0]["name"]
        row = self._scores.get((day, name, id))
        merged = row if row and _time(row) >= _time(versions[0]) else versions[0]
        for version in versions:
            merged = merged | version | {name: merged.get(name) for name in _IMMUTABLE}
        self._write(merged | {"updatedAt": self.now().isoformat()})

    def _defaults(self):
        times = dict.fromkeys(("timestamp", "createdAt", "updatedAt"), self.now().isoformat())
        return {"source": "API", "environment": "default", "projectId": "project", **times}

    def _write(self, score):
        self._scores[_time(score).date(), score["name"], score["id"]] = score

    def _post_spans(self, request):
        as_json = request.headers["content-type"] == "application/json"
        if as_json:
            body = json.loads(request.body, object_hook=_ids_as_base64)
            message = json_format.ParseDict(body, ExportTraceServiceRequest())
        else:
            message = ExportTraceServiceRequest.FromString(request.body)
        scopes = (scope for resource in message.resource_spans for scope in resource.scope_spans)
        for span in (span for scope in scopes for span in scope.spans):
            require((len(span.trace_id), len(span.span_id)) == (16, 8), "Bad ids")
            require(0 < span.start_time_unix_nano <= span.end_time_unix_nano, "Bad times")
            id, trace = span.span_id.hex(), span.trace_id.hex()
            if self.version < 4:  # From 4 on, a repeated span is stored twice.
                self.spans = [each for each in self.spans if each["id"] != id]
            attributes = {each.key: each.value.string_value for each in span.attributes}
            self.spans.append({"id": id, "traceId": trace, "name": span.name, **attributes})
        return 200, {} if as_json else b""

    def _matching(self, query, split=lambda value: [value]):
        exact = ("source", "queueId", "traceId", "name")
        known = {*exact, "fromTimestamp", "fields", "limit", "page", "cursor"}
        require(known.issuperset(query), "Unknown parameter")
        since = datetime.fromisoformat(query.get("fromTimestamp", "1970-01-01T00:00:00Z"))
        return [
            score
            for score in self._scores.values()
            if all(score.get(name) in split(query[name]) for name in exact if name in query)
            and datetime.fromisoformat(score["timestamp"]) >= since
        ]

    def _list_scores(self, query):
        groups = set(filter(None, query.get("fields", "").split(",")))
        require(groups <= {"details", "subject", "annotation"}, "Unknown field group")
        found = self._matching(query, lambda value: value.split(","))
        return _after_cursor([_as_v3(score, groups) for score in found], query)

    def _list_observations(self, query):
        spans = self.spans
        for condition in json.loads(query.get("filter", "[]")):
            require((condition["type"], condition["operator"]) == ("stringOptions", "any of"), "")
            spans = [span for span in spans if span[condition["column"]] in condition["value"]]
        return _after_cursor([{"id": s["id"], "traceId": s["traceId"]} for s in spans], query)

    def _review(self, request):
        parts = request.path.split("/")[3:]
        if len(parts) > 1:
            require(any(queue["id"] == parts[1] for queue in self.queues), "No such queue", 404)
        match request.method, parts:
            case "GET", ["score-configs"]:
                return _page(self.configs, request.query)
            case "POST", ["score-configs"]:
                config = _checked(api.CreateScoreConfigRequest, request.json)
                return self._new(self.configs, config, isArchived=False, projectId="project")
            case "GET", ["annotation-queues"]:
                return _page(self.queues, request.query)
            case "POST", ["annotation-queues"]:
                queue = _checked(api.CreateAnnotationQueueRequest, request.json)
                limit = "Maximum number of annotation queues reached on Hobby plan."
                require(self.plan != "cloud:hobby" or not self.queues, limit, 405)
                configs = set(queue["scoreConfigIds"])
                require(configs and configs <= {c["id"] for c in self.configs}, "Bad configs")
                require(all(q["name"] != queue["name"] for q in self.queues), "The name is taken")
                return self._new(self.queues, queue)
            case "GET", [_, queue, "items"]:
                return _page([i for i in self.items if i["queueId"] == queue], request.query)
            case "POST", [_, queue, "items"]:  # Items are not deduplicated.
                item = _checked(api.CreateAnnotationQueueItemRequest, request.json)
                return self._new(self.items, {"status": "PENDING", **item}, queueId=queue)
            case "PATCH", [_, _, "items", id]:
                for item in self.items:
                    if item["id"] == id:
                        item |= _checked(api.UpdateAnnotationQueueItemRequest, request.json)
                        return 200, item
        raise Refusal(404, "Not found")

    def _new(self, entries, body, **fields):
        now = self.now().isoformat()
        entries.append({"id": uuid.uuid4().hex, "createdAt": now, "updatedAt": now} | body | fields)
        return 200, entries[-1]


def _time(score):
    at = datetime.fromisoformat(score["timestamp"]).astimezone(UTC)
    return at.replace(microsecond=at.microsecond // 1_000 * 1_000)


def _checked(model, body):
    """`body` without nulls, if it has the model's fields under their names on the wire."""
    unknown = set(body) - {to_camel(name) for name in model.model_fields}
    require(not unknown, f"Unknown fields: {sorted(unknown)}")
    model.model_validate({to_snake(name): value for name, value in body.items()})
    return {name: value for name, value in body.items() if value is not None}


def _ids_as_base64(entry):
    """OTLP writes ids in hexadecimal, where protobuf's JSON has base64."""
    ids = {name: entry[name] for name in ("traceId", "spanId", "parentSpanId") if name in entry}
    return entry | {name: base64.b64encode(bytes.fromhex(id)).decode() for name, id in ids.items()}


def _as_v2(score):
    text = score["value"] if isinstance(score["value"], str) else None
    return score | ({"value": 0, "stringValue": text} if text else {})


def _as_v3(score, groups):
    names = ["id", "projectId", "name", "value", "dataType", "source", "environment"]
    names += ["timestamp", "createdAt", "updatedAt"]
    names += ["comment", "configId", "metadata"] if "details" in groups else []
    names += ["authorUserId", "queueId"] if "annotation" in groups else []
    shown = {name: score.get(name) for name in names}
    if score["dataType"] == "BOOLEAN":
        shown["value"] = bool(score["value"])
    if "subject" in groups:
        shown["subject"] = {"kind": "trace", "id": score.get("traceId")}
        if id := score.get("observationId"):
            shown["subject"] = {"kind": "observation", "id": id, "traceId": score["traceId"]}
    return shown


def _limit(query):
    require(int(query.get("limit", 50)) <= 100, "The limit is at most 100")
    return int(query.get("limit", 50))


def _page(entries, query):
    page, limit = int(query.get("page", 1)), _limit(query)
    totals = {"totalItems": len(entries), "totalPages": -(-len(entries) // limit)}
    data = entries[(page - 1) * limit : page * limit]
    return 200, {"data": data, "meta": {"page": page, "limit": limit, **totals}}


def _after_cursor(entries, query):
    start, limit = int(query.get("cursor", 0)), _limit(query)
    more = {"cursor": str(start + limit)} if start + limit < len(entries) else {}
    return 200, {"data": entries[start : start + limit], "meta": {"limit": limit, **more}}
