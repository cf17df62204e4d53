"""The base of the servers that stand in for remote services."""

import gzip
import json
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes
    status: int = 0

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Failure:
    status: int | None
    path: str = ""
    headers: dict = field(default_factory=dict)
    body: object = None
    applied: bool = False


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


def require(condition, message, status=400):
    if not condition:
        raise Refusal(status, message)


class Loopback:
    """Serves on a free port within a `with` block. Subclasses write `answer`."""

    def __init__(self):
        self.requests = []
        self.down = False
        """While true, every connection is dropped."""
        self.before = lambda request: None
        """Called with each request, before it is answered."""
        self._failures = deque()
        self._lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self._server.handle_error = lambda *_: None  # Some tests kill the client.
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.down = True
        self._server.shutdown()
        self._server.server_close()

    def fail(self, status, times=1, **options):
        """Answer the next requests whose path ends in `path` with `status`, `headers` and `body`.

        `None` drops the connection. With `applied`, the request takes effect all the same.
        """
        self._failures.extend([Failure(status, **options)] * times)

    def sent(self, method, path):
        return [r for r in self.requests if r.method == method and r.path.endswith(path)]

    def answer(self, request):
        """The status and the body, which is bytes or JSON data."""
        raise NotImplementedError

    def respond(self, request):
        self.before(request)
        with self._lock:
            self.requests.append(request)
            if self.down:
                return None, None, {}
            if failure := next((f for f in self._failures if request.path.endswith(f.path)), None):
                self._failures.remove(failure)
                if failure.applied:
                    with suppress(Refusal):
                        self.answer(request)
                body = {"message": "Failure"} if failure.body is None else failure.body
                return failure.status, body, failure.headers
            try:
                return *self.answer(request), {}
            except Refusal as refusal:
                return refusal.status, {"message": refusal.message}, {}
            except Exception as error:
                return 400, {"message": f"Invalid request data: {error!r}"}, {}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        url, headers = urlsplit(self.path), {k.lower(): v for k, v in self.headers.items()}
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), headers, body)
        request.status, reply, extra = self.server.service.respond(request)
        if request.status is None:
            self.close_connection = True
            return
        kind = "application/x-protobuf" if isinstance(reply, bytes) else "application/json"
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(request.status)
        for name, value in {"Content-Type": kind, "Content-Length": len(reply), **extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_PATCH = do_GET

    def log_message(self, *_):
        pass
