"""What a user is told when a dashboard cannot be used, against small servers of our own."""

import contextlib
import json
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from glue_ray_magics.backends.jobs.address import Address
from glue_ray_magics.backends.jobs.backend import JobsBackend
from glue_ray_magics.backends.jobs.url_provider import UrlProvider
from glue_ray_magics.common.free_port import free_port
from glue_ray_magics.link.errors import ClusterError, SettingError
from glue_ray_magics.settings.settings import Settings
from tests.support.certificates import make_certificate

pytestmark = pytest.mark.no_ray

VERSION = json.dumps({"ray_version": "2.9.0"})


@pytest.fixture(autouse=True)
def _no_credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH", "RAY_JOB_HEADERS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def like_ray(request):
    return 200, VERSION if request.path.endswith("/api/version") else "[]"


def wanting(header, value):
    return lambda request: like_ray(request) if request.headers[header] == value else (401, "no")


@contextlib.contextmanager
def server(answer, certificate=None):
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self)
            status, text = answer(self)
            self.send_response(status)
            if status == 302:
                self.send_header("Location", text)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate.certificate, certificate.key)
            http.socket = context.wrap_socket(http.socket, server_side=True)
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http{'s' * bool(certificate)}://127.0.0.1:{http.server_port}", seen
        finally:
            http.shutdown()


def backend(url, authority=None):
    return JobsBackend(Settings({"GLUE_RAY_RECONNECT_TIMEOUT": "1"}), UrlProvider(url, authority))


def failure(url, authority=None):
    """The error's text, which the doctor must give too."""
    began = time.monotonic()
    with pytest.raises((ClusterError, SettingError)) as caught:
        backend(url, authority).list_sessions()
    assert time.monotonic() - began < 10
    last = backend(url, authority).diagnose()[-1]
    assert (last.ok, last.detail) == (False, str(caught.value))
    return last.detail


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("ray://head:10001", "http://head:8265"),
        ("head:6379", "http://head:8265"),
        ("head:9000", "http://head:9000"),
        ("ray://[::1]:10001", r"http://\[::1\]:8265"),
        ("http://head:port", "http://HOST:8265"),
    ],
)
def test_an_address_of_the_wrong_kind_gets_the_right_form(typed, advice):
    with pytest.raises(SettingError, match=advice):
        Address.parse(typed)


def test_a_place_has_no_password_and_nothing_of_the_address_bar():
    assert backend("https://me:pw@Host/ray/#/overview").place == "https://host/ray"


def test_a_closed_port():
    assert "the connection was refused" in failure(f"http://127.0.0.1:{free_port()}")


@pytest.mark.full
def test_a_port_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert "does not answer" in failure(f"http://127.0.0.1:{mute.getsockname()[1]}")


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((200, "<html>It works</html>"), "is not a Ray dashboard"),
        ((200, "[1]"), "is not a Ray dashboard"),
        ((404, "nothing here"), "any path prefix"),
        ((502, "Bad Gateway"), "cannot reach Ray's dashboard"),
        ((302, "/login?state=private"), "/login. If that is the dashboard"),
        ((200, json.dumps({"ray_version": "2.3.1"})), "Ray 2.4 or later"),
        ((401, "who?"), "no token was found"),
    ],
)
def test_a_server_that_will_not_do(answer, words):
    with server(lambda request: answer) as (url, _):
        assert words in failure(url)


def test_certificates_are_checked(tmp_path):
    certificate = make_certificate(tmp_path)
    with server(like_ray, certificate) as (url, _):
        assert "is not trusted" in failure(url)
        assert "mismatch" in failure(url.replace("127.0.0.1", "localhost"), certificate.authority)
        assert "cannot be read as PEM" in failure(url, certificate.key)
        assert backend(url, certificate.authority).list_sessions() == []


def test_https_to_a_plain_port():
    with server(like_ray) as (url, _):
        assert "write http://" in failure(url.replace("http", "https"))


def test_a_wrong_token_is_named_by_its_source_only(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "mistaken")
    with server(wanting("Authorization", "Bearer right")) as (url, _):
        message = failure(url)
    assert "refused the token from RAY_AUTH_TOKEN" in message
    assert "mistaken" not in message


def test_the_token_goes_only_to_a_server_that_asks(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "right")
    with server(like_ray) as (url, seen):
        backend(url).list_sessions()
    assert [request.headers["Authorization"] for request in seen] == [None, None]


@pytest.mark.parametrize("named", [False, True])
def test_the_token_is_found_in_a_file_despite_netrc(monkeypatch, tmp_path, named):
    (tmp_path / ".netrc").write_text("default login me password other\n")
    file = tmp_path / ("token" if named else ".ray/auth_token")
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(b"\xef\xbb\xbfright\r\n")
    if named:
        monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(file))
    with server(wanting("Authorization", "Bearer right")) as (url, _):
        assert backend(url).list_sessions() == []


def test_a_login_for_a_proxy_and_rays_token_go_side_by_side(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "right")
    monkeypatch.setenv("RAY_JOB_HEADERS", '{"X-Team": "vision"}')
    with server(wanting("X-Ray-Authorization", "Bearer right")) as (url, seen):
        backend(url.replace("//", "//me:p%40ss@") + "/ray/").list_sessions()
    assert seen[-1].path == "/ray/api/jobs/"
    assert seen[-1].headers["Authorization"] == "Basic bWU6cEBzcw=="
    assert seen[-1].headers["X-Team"] == "vision"


@pytest.mark.parametrize("text", ["hidden", '["hidden"]', '{"A": 1}', '{"A": "hidden\\r\\nB: c"}'])
def test_bad_headers_are_refused_without_being_shown(monkeypatch, text):
    monkeypatch.setenv("RAY_JOB_HEADERS", text)
    message = failure(f"http://127.0.0.1:{free_port()}")
    assert "RAY_JOB_HEADERS must be" in message
    assert "hidden" not in message


def test_a_forward_proxy_is_used(monkeypatch):
    target = f"http://127.0.0.1:{free_port()}"
    with server(like_ray) as (proxy, seen):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        assert backend(target).list_sessions() == []
    assert seen[0].path == f"{target}/api/version"
    assert "HTTP_PROXY" in failure(target)


def test_the_doctor_sees_a_proxy_that_blocks_the_log_api():
    def answer(request):
        return (404, "blocked") if "/v0/" in request.path else like_ray(request)

    with server(answer) as (url, _):
        findings = backend(url).diagnose()
    assert [finding.ok for finding in findings] == [True, True, True, False]
    assert "/api/v0/logs" in findings[-1].detail
