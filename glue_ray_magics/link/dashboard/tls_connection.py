"""Frames inside TLS, inside a record stream. encryption.py says why, and when."""

from __future__ import annotations

import io
import secrets
import ssl
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

from glue_ray_magics.common.allocator import let_buffers_be_reused
from glue_ray_magics.link.dashboard.record_stream import RecordStream, closed_on_failure
from glue_ray_magics.link.frames import Frame, LinkBroken, read_frame

_SLICE_BYTES = 2**18  # small enough to stay in the processor's cache
_LARGE_FRAME_BYTES = 2**21


class TlsConnection:
    """A `Connection` between a notebook and a job's agent."""

    def __init__(self, stream: RecordStream, context: ssl.SSLContext) -> None:
        """Shake hands. Raises LinkBroken."""
        self._stream = stream
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=self.is_server)
        # OpenSSL's object is not safe for the sending and the receiving thread at once.
        self._using_tls = threading.Lock()
        self._sending = threading.Lock()
        self._plain = io.BufferedReader(_RawReader(self._read_into))
        self._shake_hands()
        self.agreed_protocol = self._tls.selected_alpn_protocol()

    def share_last_secret(self, size: int) -> bytes:
        """New random bytes, from client to server. What follows them in the stream is not TLS."""
        if not self.is_server:
            secret = secrets.token_bytes(size)
            self._send_pieces([memoryview(secret)])
            return secret
        received, filled = memoryview(bytearray(size)), 0
        while (filled := filled + self._decrypt_into(received[filled:])) < size:
            self._feed(1)
        return bytes(received)

    def send(self, frames: Sequence[Frame]) -> None:
        pieces = [piece for frame in frames for piece in frame.byte_views()]
        with self._sending, closed_on_failure(self._stream):
            self._send_pieces(pieces)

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
                # The server must not read past the client's secret.
                self._feed(1 if self.is_server else _SLICE_BYTES)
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

    def _feed(self, limit: int = _SLICE_BYTES) -> None:
        sealed = self._stream.read(limit)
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
