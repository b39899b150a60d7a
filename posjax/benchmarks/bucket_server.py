"""A local imitation of a Cloud Storage bucket, which gcsfs reaches over HTTP like a real one."""

import contextlib
import http.server
import json
import math
import os
import re
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from unittest import mock

import fsspec.config

from posjax.types import Json

NAME = "bucket"
_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)/o(?:/(.+))?")
_Answer = tuple[int, Json | bytes]


class Bucket:
    """A bucket with a flat namespace, as seen by an account with object-level permissions only.

    Attributes:
        latency: the seconds that each request takes.
        rewrite_seconds: the minimum time between two writes of one object. A write that comes
            sooner gets HTTP 429.
        page_size: the most names in one page of a listing.
        permissions: which of "list", "get", "create" and "delete" the account may do.
        fails: takes a request's verb and its object or prefix, and returns whether to answer with
            HTTP 503.
        requests: the verb and the object or prefix of each request so far.
    """

    def __init__(self, latency: float = 0, rewrite_seconds: float = 0) -> None:
        self.latency, self.rewrite_seconds, self.page_size = latency, rewrite_seconds, 1000
        self.permissions = {"list", "get", "create", "delete"}
        self.fails: Callable[[str, str], bool] = lambda verb, name: False
        self.objects: dict[str, bytes] = {}
        self.requests: list[tuple[str, str]] = []
        self._written: dict[str, float] = {}
        self._lock = threading.Lock()

    def answer(self, method: str, url: str, body: bytes) -> _Answer:
        time.sleep(self.latency)
        address = urllib.parse.urlsplit(url)
        query = dict(urllib.parse.parse_qsl(address.query))
        if not (route := _ROUTE.fullmatch(address.path)):
            return _error(403, "the account has no permission on the bucket itself")
        if route[1] != NAME:
            return _error(404, "the bucket does not exist")
        name, verb = urllib.parse.unquote(route[2] or ""), method.lower()
        if method == "POST":
            if query["uploadType"] != "multipart":
                return _error(400, "this server takes no upload of 50 MiB or more")
            _, description, content, _ = (b"\n" + body).split(b"\n" + body[: body.index(b"\n")])
            verb, name = "create", json.loads(description.partition(b"\n\n")[2])["name"]
            body = content.partition(b"\n\n")[2]
        elif not name:
            verb, name = "list", query.get("prefix", "")
        with self._lock:
            self.requests.append((verb, name))
            return self._act(verb, name, query, body)

    def _act(self, verb: str, name: str, query: dict[str, str], body: bytes) -> _Answer:
        needed = {verb, "delete"} if verb == "create" and name in self.objects else {verb}
        if lacking := needed - self.permissions:
            return _error(403, f"the account does not have storage.objects.{min(lacking)} access")
        if self.fails(verb, name):
            return _error(503, "Service Unavailable")
        if verb == "list":
            return 200, self._page(name, query)
        if verb == "create":
            if time.monotonic() - self._written.get(name, -math.inf) < self.rewrite_seconds:
                return _error(429, "the object exceeded the rate limit for mutations")
            self.objects[name], self._written[name] = body, time.monotonic()
        if name not in self.objects:
            return _error(404, "No such object")
        if verb == "delete":
            del self.objects[name]
            return 204, b""
        return 200, self.objects[name] if query.get("alt") == "media" else self._described(name)

    def _page(self, prefix: str, query: dict[str, str]) -> Json:
        names = {name for name in self.objects if name.startswith(prefix)}
        if query.get("delimiter"):
            names = {prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in names}
        left = sorted(name for name in names if name > query.get("pageToken", ""))
        shown = left[: min(self.page_size, int(query["maxResults"]))]
        folders = [n for n in shown if query.get("delimiter") and n.endswith("/") and n != prefix]
        items = [self._described(name) for name in shown if name not in folders]
        more = {"nextPageToken": shown[-1]} if shown != left else {}
        return {"kind": "storage#objects", "items": items, "prefixes": folders, **more}

    def _described(self, name: str) -> Json:
        return {"bucket": NAME, "name": name, "size": str(len(self.objects[name]))}


@contextlib.contextmanager
def serving(bucket: Bucket) -> Iterator[str]:
    """Serves the bucket on a local port, and yields its `gs://` URL.

    Inside the block, all `gs://` requests go to this server, including those of child processes.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def respond(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = bucket.answer(self.command, self.path, body)
            content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def handle(self) -> None:
            # gcsfs abandons a request whose answer it no longer needs.
            with contextlib.suppress(ConnectionError):
                super().handle()

        do_GET = do_POST = do_DELETE = respond

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        # With the token "anon", gcsfs looks for no credentials. With a plain HTTP endpoint, it
        # makes no gRPC calls.
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        variables = dict.fromkeys(("FSSPEC_GS", "FSSPEC_GCS"), json.dumps(options))
        # Otherwise gcsfs's telemetry would query the cloud's metadata server.
        variables |= {"GCSFS_NO_TELEMETRY": "true", "NO_GCE_CHECK": "true"}
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        with (
            mock.patch.dict(os.environ, variables),
            mock.patch.dict(fsspec.config.conf, gs=options, gcs=options),
        ):
            try:
                yield f"gs://{NAME}"
            finally:
                server.shutdown()


def _error(status: int, message: str) -> _Answer:
    return status, {"error": {"code": status, "message": message}}
