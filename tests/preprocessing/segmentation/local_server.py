"""A loopback HTTP server that replaces Zenodo."""

from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread


class Server(HTTPServer):
    """Serves `files` by path, logs each request's path and offset, and truncates responses to `byte_limits`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests, self.byte_limits, self.supports_ranges = {}, [], [], True


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        server.requests.append((self.path, start))
        if self.path not in server.files:
            return self.send_error(404)
        start *= server.supports_ranges
        if not (body := server.files[self.path][start:]):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body[: server.byte_limits.pop(0) if server.byte_limits else None])

    def do_CONNECT(self):
        """As a proxy, log the request and forward nothing."""
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def run_server():
    with Server() as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
