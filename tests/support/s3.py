"""moto's S3 server on loopback, with faults on request. Run as a program, it is that server."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

BUCKET = "s3://bucket"
WRITES = "(PUT|POST|DELETE) "
# Only the development environment has moto. The others lie beside it.
SERVER_PYTHON = Path(sys.prefix).with_name("tf215") / "bin" / "python"

_CONTROL = "/_control/"
# No client may look for a region or for credentials anywhere else.
_OFFLINE = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1",
}


class Store:
    """The server that S3_ENDPOINT names. A pattern is matched with `METHOD /bucket/key?query`."""

    def __init__(self, endpoint=None):
        address = (endpoint or os.environ["S3_ENDPOINT"]).replace("http://", "")
        assert re.fullmatch(r"127\.0\.0\.1:\d+", address)
        self._url = f"http://{address}"

    def _ask(self, path, method="POST", **arguments):
        body = json.dumps(arguments).encode() if method == "POST" else None
        request = urllib.request.Request(self._url + path, body, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.read()

    @contextlib.contextmanager
    def failing(self, pattern, *, after=0, times=None, status=403):
        """Refuses the requests that match, but for the first `after`. Clients repeat after a 5xx."""
        self._ask(f"{_CONTROL}fault", pattern=pattern, after=after, times=times, status=status)
        try:
            yield
        finally:
            self._ask(f"{_CONTROL}fault", pattern=None)

    def stalling(self, pattern, after=0):
        """Such requests get no answer until the block ends, and are never carried out."""
        return self.failing(pattern, after=after, status=None)

    def faults(self, wait_seconds=0):
        """How many requests the last fault has struck."""
        return json.loads(self._ask(f"{_CONTROL}struck", seconds=wait_seconds))

    def take_log(self):
        """Each request since the last call, with the bytes that it sent."""
        return json.loads(self._ask(f"{_CONTROL}log"))


@contextlib.contextmanager
def server(is_tensorflow_1):
    """Gives the environment that a client must have before it starts."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "S3_"))}
    process = subprocess.Popen(
        [str(SERVER_PYTHON), "-I", __file__],
        env={**inherited, **_OFFLINE},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    try:
        address = f"127.0.0.1:{int(process.stdout.readline())}"
        Store(address)._ask("/bucket", "PUT")
        endpoint = address if is_tensorflow_1 else f"http://{address}"
        # The least size of a part, so that a small file is sent in several.
        client = {"S3_USE_HTTPS": "0", "S3_MULTI_PART_UPLOAD_CHUNK_SIZE": str(5 * 2**20)}
        yield {**inherited, **_OFFLINE, **client, "S3_ENDPOINT": endpoint}
    finally:
        process.communicate()


class _Faults:
    """WSGI middleware."""

    def __init__(self, app):
        self._app, self._changed = app, threading.Condition()
        self._fault, self._matched, self._struck, self._log = {"pattern": None}, 0, 0, []

    def __call__(self, environ, start_response):
        path, sent = environ["PATH_INFO"], int(environ.get("CONTENT_LENGTH") or 0)
        if path.startswith(_CONTROL):
            with self._changed:
                arguments = json.loads(environ["wsgi.input"].read(sent))
                body = json.dumps(getattr(self, path[len(_CONTROL) :])(**arguments)).encode()
            start_response("200 OK", [("Content-Length", str(len(body)))])
            return [body]
        line = f"{environ['REQUEST_METHOD']} {path}?{environ['QUERY_STRING']}"
        with self._changed:
            self._log.append((line, sent))
            fault = self._fault
            if not self._strikes(line):
                return list(self._app(environ, start_response))
            environ["wsgi.input"].read(sent)
            self._changed.wait_for(lambda: fault["status"] or self._fault is not fault)
        status = fault["status"] or 403
        code = "AccessDenied" if status == 403 else "InternalError"
        body = f"<Error><Code>{code}</Code><Message>Injected fault</Message></Error>".encode()
        start_response(f"{status} {code}", [("Content-Length", str(len(body)))])
        return [body]

    def _strikes(self, line):
        fault = self._fault
        if fault["pattern"] is None or not re.match(fault["pattern"], line):
            return False
        self._matched += 1
        if self._matched <= fault["after"] or self._struck == fault["times"]:
            return False
        self._struck += 1
        self._changed.notify_all()
        return True

    def fault(self, **fault):
        self._fault = fault
        if fault["pattern"] is not None:
            self._matched = self._struck = 0
        self._changed.notify_all()

    def struck(self, seconds):
        self._changed.wait_for(lambda: self._struck, seconds)
        return self._struck

    def log(self):
        log, self._log = self._log, []
        return log


def _serve():
    import logging

    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    http = make_server("127.0.0.1", 0, _Faults(create_backend_app("s3")), threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    print(http.server_port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve()
