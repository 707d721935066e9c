"""An ingress on loopback that sends a request without today's login to its login page."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def _forward(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = 302, {"Location": "/login"}, b""
        if self.headers["Cookie"] == self.server.login:
            with contextlib.closing(http.client.HTTPConnection(*self.server.target)) as behind:
                behind.request(self.command, self.path, sent, dict(self.headers))
                answer = behind.getresponse()
                status, body = answer.status, answer.read()
                kept = ("content-type", "content-encoding")
                headers = {
                    name: value for name, value in answer.getheaders() if name.lower() in kept
                }
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_DELETE = _forward

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def ingress_before(port, login):
    """Yields the server, which has a `url`. Changing its `login` makes the old one expire."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.target, server.login = ("127.0.0.1", port), login
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
