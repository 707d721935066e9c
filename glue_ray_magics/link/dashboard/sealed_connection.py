"""Frames sealed whole with AES-256-GCM, inside a record stream, under keys that TLS has carried.

Python's `ssl` works 16 KB at a time and copies each byte twice more, which takes about twice the
CPU. Each direction has its own key, and its messages are numbered from 0, in a 12-byte big-endian
nonce. A message is its ciphertext and a 16-byte tag, and a frame is two of them:

    the frame's length (4 bytes, big-endian) | the frame

The length is sealed too, so that a changed one is noticed before anything waits for that much.
"""

from __future__ import annotations

import itertools
import struct
import threading
from collections.abc import Iterator, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from glue_ray_magics.common.allocator import let_buffers_be_reused
from glue_ray_magics.link.dashboard.record_stream import RecordStream, closed_on_failure
from glue_ray_magics.link.frames import MAX_FRAME_BYTES, BadFrame, Frame, LinkBroken, frame_in

KEY_BYTES = 32
_NONCE_BYTES, _TAG_BYTES = 12, 16
_SPARE_BYTES = 15  # older releases of cryptography want this much more room than they fill
_LENGTH = struct.Struct("!I")
_LONGEST_BYTES = MAX_FRAME_BYTES + 2**20  # with the most buffer lengths that a frame can have
_SLICE_BYTES = 2**20
_JOIN_BELOW_BYTES = 2**16


class SealedConnection:
    """A `Connection` between a notebook and a job's agent. `secure` makes one if both can."""

    def __init__(self, stream: RecordStream, sending_key: bytes, receiving_key: bytes) -> None:
        self._stream = stream
        self._outgoing, self._incoming = _ciphers(sending_key), _ciphers(receiving_key)
        self._sending = threading.Lock()

    def send(self, frames: Sequence[Frame]) -> None:
        messages: list[list[memoryview]] = []
        for frame in frames:
            pieces = frame.byte_views()
            messages += [[memoryview(_LENGTH.pack(sum(map(len, pieces))))], pieces]
        with self._sending, closed_on_failure(self._stream):
            self._write(itertools.chain.from_iterable(map(self._seal, messages)))

    def receive(self) -> Frame:
        (length,) = _LENGTH.unpack(self._open(_LENGTH.size))
        if length > _LONGEST_BYTES:
            raise BadFrame(f"the frame is larger than {MAX_FRAME_BYTES} bytes")
        return frame_in(self._open(length))

    def close(self) -> None:
        self._stream.close()

    def _seal(self, pieces: list[memoryview]) -> Iterator[bytes]:
        encryptor = next(self._outgoing).encryptor()
        for piece in pieces:
            if len(piece) > _SLICE_BYTES:
                let_buffers_be_reused()
            for start in range(0, len(piece), _SLICE_BYTES):
                yield encryptor.update(piece[start : start + _SLICE_BYTES])
        yield encryptor.finalize() + encryptor.tag

    def _write(self, sealed: Iterator[bytes]) -> None:
        """Each piece of an upload is a system call, so the small ones are joined."""
        small = bytearray()
        for piece in sealed:
            if len(piece) < _JOIN_BELOW_BYTES and len(small) < _SLICE_BYTES:
                small += piece
                continue
            if small:
                self._stream.write(bytes(small), more=True)
                small.clear()
            self._stream.write(piece, more=True)
        self._stream.write(bytes(small))

    def _open(self, size: int) -> memoryview:
        if size > _SLICE_BYTES:
            let_buffers_be_reused()
        decryptor = next(self._incoming).decryptor()
        plain, filled = memoryview(bytearray(size + _SPARE_BYTES)), 0
        while filled < size:
            filled += decryptor.update_into(self._stream.read(size - filled), plain[filled:])
        tag = b""
        while len(tag) < _TAG_BYTES:
            tag += self._stream.read(_TAG_BYTES - len(tag))
        try:
            decryptor.finalize_with_tag(tag)
        except InvalidTag:
            raise LinkBroken("the data was changed on its way") from None
        return plain[:size]


def _ciphers(key: bytes) -> Iterator[Cipher[modes.GCM]]:
    """One for each message, since a nonce must never serve twice."""

    def cipher(number: int) -> Cipher[modes.GCM]:
        return Cipher(algorithms.AES(key), modes.GCM(number.to_bytes(_NONCE_BYTES, "big")))

    return map(cipher, itertools.count())  # a generator would end at a KeyboardInterrupt
