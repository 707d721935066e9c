"""Real nginx with TLS and a path prefix. Its buffering and 1 MB body limit are its defaults."""

import contextlib
import shutil
import socket
import subprocess

from glue_ray_magics.common.free_port import free_port
from tests.support.notebook import wait_until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")

_CONFIGURATION = """
daemon off;
master_process off;
pid {folder}/nginx.pid;
events {{}}
http {{
    access_log {folder}/access.log;
    client_body_temp_path {folder}/body;
    proxy_temp_path {folder}/proxy;
    fastcgi_temp_path {folder}/fastcgi;
    uwsgi_temp_path {folder}/uwsgi;
    scgi_temp_path {folder}/scgi;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {certificate.certificate};
        ssl_certificate_key {certificate.key};
        location /team/ray/ {{ proxy_pass {target}/; }}
        location / {{ return 200 "Welcome"; }}
    }}
}}
"""


@contextlib.contextmanager
def nginx_before(target, folder, certificate):
    """Yields the server's root URL. The dashboard is under /team/ray."""
    port = free_port()
    file = folder / "nginx.conf"
    file.write_text(
        _CONFIGURATION.format(folder=folder, port=port, certificate=certificate, target=target)
    )

    def listening():
        assert server.poll() is None, (folder / "error.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([NGINX, "-p", folder, "-e", folder / "error.log", "-c", file]) as server:
        try:
            wait_until(listening)
            yield f"https://127.0.0.1:{port}"
        finally:
            server.kill()
