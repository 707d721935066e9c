"""Tiny packages, and an index on loopback that serves them to those who know its password."""

import base64
import contextlib
import functools
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


def make_wheel(folder, name, version="1.0"):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = {version!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for each, text in files.items():
            wheel.writestr(each, text)
    return path


@contextlib.contextmanager
def private_index(folder, password):
    """Serves `folder`, which has a subfolder for each package. Yields a URL with the password."""
    expected = "Basic " + base64.b64encode(f"user:{password}".encode()).decode()

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] == expected:
                return super().send_head()
            return self.send_error(401)

        def log_message(self, *arguments):
            pass

    folder.mkdir(exist_ok=True)
    handler = functools.partial(Handler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://user:{password}@127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
