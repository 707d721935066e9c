"""Tiny wheels, and a package index on loopback that serves them."""

import base64
import hashlib
import http.server
import re
import threading
import zipfile
from pathlib import Path


def wheel_files(name, version, requires=(), extras=(), script=False, files=None):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Provides-Extra: {extra}" for extra in extras]
    headers += [f"Requires-Dist: {needed}" for needed in requires]
    source = f"import sys\nVERSION = {version!r}\ndef main(): print(VERSION, sys.prefix)\n"
    content = {
        f"{module}/__init__.py": source,
        **(files or {}),
        f"{info}/METADATA": "\n".join(headers) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if script:
        content[f"{info}/entry_points.txt"] = f"[console_scripts]\n{name} = {module}:main\n"
    rows = [f"{path},sha256={_digest(text)},{len(text.encode())}" for path, text in content.items()]
    return {**content, f"{info}/RECORD": "\n".join([*rows, f"{info}/RECORD,,"]) + "\n"}


def _digest(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def build_wheel(folder, name, version, **details):
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in wheel_files(name, version, **details).items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return wheel


def put_installed(site, name, version, **details):
    for path, text in wheel_files(name, version, **details).items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)


class Index:
    def __init__(self, folder: Path, tls=None):
        self.folder = folder
        self.requests = []
        self.credentials = None
        self.answering = threading.Event()
        self.answering.set()
        self.asked = threading.Event()
        folder.mkdir(parents=True, exist_ok=True)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.index = self
        self._server.handle_error = lambda *_: None  # killed installers hang up
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}/simple"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, name, version, **details):
        return build_wheel(self.folder, name, version, **details)

    def close(self):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server.index
        index.requests.append(self.path)
        index.asked.set()
        index.answering.wait()
        expected = index.credentials and base64.b64encode(index.credentials.encode()).decode()
        if expected and self.headers["Authorization"] != f"Basic {expected}":
            return self._answer(401, b"")
        name = self.path.strip("/").rpartition("/")[2]
        if self.path.startswith("/files/"):
            return self._answer(200, (index.folder / name).read_bytes(), "application/zip")
        wheels = index.folder.glob(f"{re.sub(r'[-.]', '_', name)}-*.whl")
        links = "".join(f'<a href="/files/{wheel.name}">{wheel.name}</a>' for wheel in wheels)
        return self._answer(200 if links else 404, f"<!DOCTYPE html>{links}".encode())

    do_HEAD = do_GET

    def _answer(self, status, body, kind="text/html"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
