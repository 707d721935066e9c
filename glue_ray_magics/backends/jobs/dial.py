"""The notebook's end of the dashboard link."""

from __future__ import annotations

import datetime
import secrets
import ssl
import tempfile
import time
from collections.abc import Callable

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from glue_ray_magics.backends.jobs.dashboard import Dashboard
from glue_ray_magics.backends.jobs.mailboxes import NotebookMailboxes
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.dashboard.encryption import new_context, secure
from glue_ray_magics.link.dashboard.pace import Pace
from glue_ray_magics.link.dashboard.record_stream import RecordStream
from glue_ray_magics.link.dashboard.wire import BINARY_FILES, TEXT_FILES, Handshake, Names
from glue_ray_magics.link.frames import LinkBroken

PACE = Pace(asks=True, fastest=0.002, streaming=0.05, slowest=4.0, linger=0.0)
_REPEAT_SECONDS = 1.5


def dial(
    dashboard: Dashboard,
    node_id: str,
    names: Names,
    *,
    check_job: Callable[[], object],
    seconds: float,
    pace: Pace = PACE,
) -> Connection:
    """Repeat the handshake until the agent answers. `check_job` raises if it never will."""
    context, certificate = new_identity()
    files = BINARY_FILES if dashboard.passes_binary_files else TEXT_FILES
    handshake = Handshake(secrets.token_hex(8), certificate, files)
    try:
        _await_answer(dashboard, node_id, names, handshake, check_job, time.monotonic() + seconds)
    except BaseException:
        dashboard.expire_packages([names.handshake])
        raise
    mailboxes = NotebookMailboxes(dashboard, node_id, names, handshake.attachment)
    return secure(RecordStream(mailboxes, pace), context)


def _await_answer(
    dashboard: Dashboard,
    node_id: str,
    names: Names,
    handshake: Handshake,
    check_job: Callable[[], object],
    deadline: float,
) -> None:
    while time.monotonic() < deadline:
        # Repeated, because another notebook's handshake may replace ours.
        dashboard.put_package(names.handshake, handshake.encode())
        sent = time.monotonic()
        while (waited := time.monotonic() - sent) < _REPEAT_SECONDS:
            time.sleep(0.02 + waited / 10)
            if dashboard.log_names(node_id, names.down_list(handshake.attachment)):
                return
        check_job()
    raise LinkBroken("the session's job is running, but does not answer")


def new_identity() -> tuple[ssl.SSLContext, str]:
    """A TLS server context with a new key, and its certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "glue-ray")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        # It is trusted for one attachment, whatever the cluster's clock says.
        .not_valid_before(datetime.datetime(1970, 1, 2))
        .not_valid_after(datetime.datetime(9999, 1, 1))
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    # The ssl module reads keys only from files, so this one is written encrypted.
    password = secrets.token_hex(32).encode()
    locked_key = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    context = new_context(server=True)
    with tempfile.NamedTemporaryFile() as file:
        file.write(locked_key + certificate)
        file.flush()
        context.load_cert_chain(file.name, password=password)
    return context, certificate.decode()
