"""Frames inside TLS, inside a record stream.

Records pass through Ray's log folder, which log collectors ship elsewhere. TLS gives each
attachment keys that never leave the two processes, and needs only the standard library on the
cluster. The notebook is the TLS server, since only it is sure to be able to make a certificate.
"""

from __future__ import annotations

import io
import ssl
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

from glue_ray_magics.common.allocator import let_buffers_be_reused
from glue_ray_magics.link.dashboard.record_stream import RecordStream
from glue_ray_magics.link.frames import Frame, LinkBroken, read_frame

_SLICE_BYTES = 2**18  # small enough to stay in the processor's cache
_LARGE_FRAME_BYTES = 2**21


def new_context(*, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE+AESGCM")  # for a cluster whose OpenSSL predates TLS 1.3
    return context


def context_trusting(certificate: str) -> ssl.SSLContext:
    """The agent's side: it talks to the holder of this certificate's key, and nobody else."""
    context = new_context(server=False)
    context.check_hostname = False
    context.load_verify_locations(cadata=certificate)
    return context


class TlsConnection:
    """A `Connection` between a notebook and a job's agent."""

    def __init__(self, stream: RecordStream, context: ssl.SSLContext) -> None:
        """Shake hands. Raises LinkBroken, and then has closed the stream."""
        self._stream = stream
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(
            self._incoming, self._outgoing, server_side=context.protocol == ssl.PROTOCOL_TLS_SERVER
        )
        # OpenSSL's object is not safe for the sending and the receiving thread at once.
        self._using_tls = threading.Lock()
        self._sending = threading.Lock()
        self._plain = io.BufferedReader(_RawReader(self._read_into))
        try:
            self._shake_hands()
        except BaseException:
            stream.close()
            raise

    def send(self, frames: Sequence[Frame]) -> None:
        pieces = [memoryview(piece) for frame in frames for piece in frame.pieces()]
        with self._sending:
            try:
                self._send_pieces([piece.cast("B") for piece in pieces if piece.nbytes])
            except BaseException:
                # Half a frame may have gone, as after KeyboardInterrupt; nothing can follow it.
                self._stream.close()
                raise

    def receive(self) -> Frame:
        return read_frame(self._plain.read)

    def close(self) -> None:
        self._stream.close()

    def _shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                self._flush()
                self._feed()
            except ssl.SSLError as error:
                raise LinkBroken(f"the two sides could not agree on a key: {error}") from error
            else:
                self._flush()
                return

    def _send_pieces(self, pieces: list[memoryview]) -> None:
        left = sum(map(len, pieces))
        if left < _SLICE_BYTES:
            pieces = [memoryview(b"".join(pieces))]
        elif left > _LARGE_FRAME_BYTES:
            let_buffers_be_reused()
        for piece in pieces:
            for start in range(0, len(piece), _SLICE_BYTES):
                try:
                    with self._using_tls:
                        left -= self._tls.write(piece[start : start + _SLICE_BYTES])
                except ssl.SSLError as error:
                    raise LinkBroken(f"cannot encrypt: {error}") from error
                self._flush(more=left > 0)

    def _flush(self, *, more: bool = False) -> None:
        with self._using_tls:
            sealed = self._outgoing.read()
        if sealed:
            self._stream.write(sealed, more=more)

    def _feed(self) -> None:
        sealed = self._stream.read(_SLICE_BYTES)
        with self._using_tls:
            self._incoming.write(sealed)

    def _read_into(self, target: memoryview) -> int:
        if len(target) > _LARGE_FRAME_BYTES:
            let_buffers_be_reused()
        while not (size := self._decrypt_into(target)):
            self._feed()
        return size

    def _decrypt_into(self, target: memoryview) -> int:
        size, wanted = 0, len(target)
        # OpenSSL gives at most 16 KB at a time. With a buffer, the result is a count.
        read = cast("Callable[[int, memoryview], int]", self._tls.read)
        try:
            with self._using_tls:
                while size < wanted:
                    if not (count := read(wanted - size, target[size:])):
                        raise LinkBroken("the other side closed the connection")
                    size += count
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            raise LinkBroken(f"the data was changed on its way: {error}") from error
        return size


class _RawReader(io.RawIOBase):
    """Lets a BufferedReader have large buffers decrypted straight into their place."""

    def __init__(self, read_into: Callable[[memoryview], int]) -> None:
        self._read_into = read_into

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        return self._read_into(target)
