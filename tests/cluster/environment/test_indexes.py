import socket
import ssl
import subprocess

import pytest

from glue_ray_magics.link.errors import PackageError
from tests.cluster.environment.conftest import added_by, contents
from tests.cluster.environment.index import Index, build_wheel
from tests.support.certificates import make_certificate

pytestmark = pytest.mark.no_ray

PASSWORD = "hunter2-correct-horse"


@pytest.fixture
def closed_url():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{ours.getsockname()[1]}/simple"


def write_config(machine, name, text):
    file = machine.folder / "home/.config" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode())


@pytest.mark.parametrize(
    "text",
    [
        "[global]\nindex-url = {url}\n",
        "\ufeff[global]\r\nindex_url={url}\r\ntimeout = 7.5\r\n",
        "[global]\nindex-url = {closed}\n[install]\nindex-url = {url}\nuser = true\n",
    ],
)
def test_pip_conf_is_honoured(machine, closed_url, text):
    machine.index.add("kit", "1.0")
    del machine.variables["PIP_INDEX_URL"]
    write_config(machine, "pip/pip.conf", text.format(url=machine.index.url, closed=closed_url))
    assert added_by(machine.build("kit")) == ["kit-1.0"]


def test_uv_variables_are_honoured(machine, either_installer):
    machine.index.add("kit", "1.0")
    machine.variables["UV_DEFAULT_INDEX"] = machine.variables.pop("PIP_INDEX_URL")
    assert added_by(machine.build("kit")) == ["kit-1.0"]


def test_uv_settings_go_before_pip_settings(machine, closed_url):
    machine.index.add("kit", "1.0")
    machine.index.add("bolt", "1.0")
    machine.variables["PIP_INDEX_URL"] = closed_url
    write_config(machine, "uv/uv.toml", f'[[index]]\nurl = "{machine.index.url}"\ndefault = true')
    assert added_by(machine.build("kit")) == ["kit-1.0"]
    write_config(machine, "uv/uv.toml", "")
    machine.variables["UV_DEFAULT_INDEX"] = machine.index.url
    assert added_by(machine.build("bolt")) == ["bolt-1.0"]


def test_an_extra_index_and_find_links_work_as_with_pip(machine, either_installer, tmp_path):
    extra = Index(tmp_path / "extra")
    extra.add("kit", "1.0")
    machine.index.add("kit", "2.0", requires=["bolt", "nut"])
    extra.add("nut", "1.0")
    build_wheel(tmp_path / "links", "bolt", "1.0")
    machine.variables["PIP_EXTRA_INDEX_URL"] = extra.url
    machine.variables["PIP_FIND_LINKS"] = f"{tmp_path}/absent {tmp_path}/links"
    try:
        assert added_by(machine.build("kit")) == ["bolt-1.0", "kit-2.0", "nut-1.0"]
    finally:
        extra.close()


def test_no_index_is_honoured(machine, either_installer):
    machine.index.add("kit", "1.0")
    machine.variables["PIP_NO_INDEX"] = "true"
    with pytest.raises(PackageError, match="no package index was reached"):
        machine.build("kit")
    assert machine.index.requests == []


def test_another_index_is_not_served_from_the_cache(machine, tmp_path):
    machine.index.add("kit", "1.0")
    machine.build("kit")
    other = Index(tmp_path / "other")
    other.add("kit", "2.0")
    machine.variables["PIP_INDEX_URL"] = other.url
    try:
        assert added_by(machine.build("kit")) == ["kit-2.0"]
    finally:
        other.close()


def test_without_an_index_the_error_lists_what_the_image_needs(
    machine, either_installer, closed_url
):
    machine.variables.update(PIP_INDEX_URL=closed_url, PIP_RETRIES="1", UV_HTTP_RETRIES="0")
    with pytest.raises(
        PackageError, match=r"(?s)no package index.*pip install ipykernel 'kit>=2'\n"
    ):
        machine.build("ipykernel", "wire", "kit>=2")


def test_a_private_ca_is_honoured(machine, either_installer, tmp_path):
    certificates = make_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates.certificate, certificates.key)
    secure = Index(tmp_path / "secure", tls=context)
    secure.add("kit", "1.0")
    machine.variables.update(PIP_INDEX_URL=secure.url, PIP_RETRIES="0")
    try:
        with pytest.raises(PackageError, match="certificate is not trusted"):
            machine.build("kit")
        write_config(machine, "pip/pip.conf", f"[global]\ncert = {certificates.authority}\n")
        assert added_by(machine.build("kit")) == ["kit-1.0"]
    finally:
        secure.close()


def test_a_password_is_used_and_shown_nowhere(machine, either_installer, monkeypatch):
    commands = []
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda c, **k: commands.append(c) or start(c, **k))
    wheel = machine.index.add("bolt", "1.0")
    machine.index.add("kit", "1.0")
    machine.index.credentials = f"ada:{PASSWORD}"
    url = machine.index.url.replace("://", f"://ada:{PASSWORD}@")
    machine.variables["PIP_INDEX_URL"] = url

    built = machine.build("kit", f"bolt @ {url.removesuffix('simple')}files/{wheel.name}")
    machine.index.credentials = "ada:changed"
    with pytest.raises(PackageError, match="refused the credentials") as refused:
        machine.build("nut")
    with pytest.raises(PackageError) as failed:
        machine.build(f"{url}/nut-1.0-py3-none-any.whl")

    assert added_by(built) == ["bolt-1.0", "kit-1.0"]
    kept = contents(machine.cache)
    assert PASSWORD not in str([commands, machine.reports, refused.value, failed.value, kept])


def test_a_broken_pip_conf_is_named_and_not_quoted(machine):
    write_config(machine, "pip/pip.conf", f"index-url = https://ada:{PASSWORD}@example.test\n")
    with pytest.raises(PackageError, match=r"pip\.conf is not a valid") as error:
        machine.build("kit")
    assert PASSWORD not in str(error.value)
