"""Turns a record stream into a private connection, in the quickest way that both sides know.

Records pass through Ray's log folder, which log collectors ship elsewhere. So each attachment has
keys that never leave the two processes. It begins with a TLS handshake, which needs only the
standard library on the cluster. The notebook is the TLS server, since only it is sure to be able
to make a certificate.

If both name `SEALED_FRAMES` in that handshake (ALPN), the agent sends two new keys through TLS, its
own first, and `SealedConnection` takes over. Otherwise, as with the first release, TLS carries on.
"""

from __future__ import annotations

import ssl

from glue_ray_magics.common.versions import version_of
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.dashboard.record_stream import RecordStream, closed_on_failure
from glue_ray_magics.link.dashboard.tls_connection import TlsConnection

SEALED_FRAMES = "glue-ray-sealed-1"
_OLDEST_CRYPTOGRAPHY = (41,)


def new_context(*, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE+AESGCM")  # for a cluster whose OpenSSL predates TLS 1.3
    if server:
        context.num_tickets = 0  # they would follow the handshake, where TLS may have ended
    if _can_seal():
        context.set_alpn_protocols([SEALED_FRAMES])
    return context


def context_trusting(certificate: str) -> ssl.SSLContext:
    """The agent's side: it talks to the holder of this certificate's key, and nobody else."""
    context = new_context(server=False)
    context.check_hostname = False
    context.load_verify_locations(cadata=certificate)
    return context


def secure(stream: RecordStream, context: ssl.SSLContext) -> Connection:
    """Raises LinkBroken, and then has closed the stream."""
    with closed_on_failure(stream):
        tls = TlsConnection(stream, context)
        if tls.agreed_protocol != SEALED_FRAMES:
            return tls
        from glue_ray_magics.link.dashboard.sealed_connection import KEY_BYTES, SealedConnection

        keys = tls.share_last_secret(2 * KEY_BYTES)
    agents, notebooks = keys[:KEY_BYTES], keys[KEY_BYTES:]
    if tls.is_server:
        return SealedConnection(stream, notebooks, agents)
    return SealedConnection(stream, agents, notebooks)


def _can_seal() -> bool:
    """`ray[default]` brings cryptography nowadays, but a cluster need not have it."""
    try:
        import cryptography.hazmat.primitives.ciphers
    except KeyboardInterrupt:
        raise
    except BaseException:  # a broken install raises Rust's panic, which is no Exception
        return False
    return version_of(cryptography.__version__) >= _OLDEST_CRYPTOGRAPHY
