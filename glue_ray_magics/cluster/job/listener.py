"""The agent's end of the dashboard link: it turns each handshake into a connection."""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import ssl
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from glue_ray_magics.cluster.job.upload_log import UploadLog
from glue_ray_magics.cluster.job.wake_up import WakeUps
from glue_ray_magics.cluster.ray_private import Store
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.dashboard.encryption import context_trusting, secure
from glue_ray_magics.link.dashboard.outbox import Capacity
from glue_ray_magics.link.dashboard.pace import Pace
from glue_ray_magics.link.dashboard.record_stream import RecordStream
from glue_ray_magics.link.dashboard.wire import (
    BINARY_FILES,
    Handshake,
    Names,
    encode_binary_file,
    encode_line,
)
from glue_ray_magics.link.frames import Bytes, LinkBroken

PACE = Pace(
    asks=False,
    fastest=0.001,
    streaming=0.02,
    slowest=0.15,
    slowest_if_woken=3.0,
    linger=5.0,
    silence=26.0,
)
# As base64, each of these stays under 1 MB.
TEXT_CAPACITY = Capacity(700_000, window_bytes=8 * 2**20, window_records=32, posts_at_once=1)
# A transfer's chunk fits in one of these.
BINARY_CAPACITY = Capacity(5 * 2**20, window_bytes=64 * 2**20, window_records=32, posts_at_once=1)
_HANDSHAKE_SECONDS = 1.0
_LISTED_RECORD_BYTES = 12_000  # a full window of these stays under 1 MB
_STALE_LIST_BYTES = 8_000

_log = logging.getLogger(__name__)


class ClusterMailboxes:
    """`Mailboxes` for the agent's `RecordStream`: it writes log files, and reads Ray's store."""

    def __init__(
        self, store: Store, folder: Path, names: Names, handshake: Handshake, wake_ups: WakeUps
    ) -> None:
        self._store = store
        self._wake_ups = wake_ups
        self._folder = folder
        self._names = names
        self._attachment = handshake.attachment
        self._is_binary = handshake.files >= BINARY_FILES
        self.capacity = BINARY_CAPACITY if self._is_binary else TEXT_CAPACITY
        self._list = folder / names.down_list(self._attachment)
        self._writing = threading.Lock()
        self._lines: deque[tuple[int, bytes, Path | None]] = deque()
        self._stale_bytes = 0

    def post(self, number: int, record: Sequence[Bytes]) -> None:
        is_listed = sum(map(len, record)) <= _LISTED_RECORD_BYTES
        own_file = None if is_listed else self._write_own_file(number, record)
        line = encode_line(number, b"".join(record) if is_listed else b"")
        with self._writing, self._list.open("ab") as file:
            self._lines.append((number, line, own_file))
            file.write(line)
            if number == 0:
                self._wake_ups.watch_reads(self._list)

    def collect(self, number: int) -> Iterator[bytes]:
        for each in itertools.count(number):
            name = self._names.up_record(self._attachment, each)
            if (record := self._store.get(name)) is None:
                return
            yield record
            self._store.delete(name)

    def release(self, count: int) -> None:
        with self._writing:
            while self._lines and self._lines[0][0] < count:
                _, line, own_file = self._lines.popleft()
                self._stale_bytes += len(line)
                if own_file:
                    own_file.unlink(missing_ok=True)
            if self._stale_bytes > _STALE_LIST_BYTES:
                # Replaced in one step, since Ray may be reading it.
                shorter = self._list.with_suffix(".new")
                shorter.write_bytes(b"".join(line for _, line, _ in self._lines))
                self._wake_ups.watch_reads(shorter)
                shorter.replace(self._list)
                self._stale_bytes = 0

    def close(self, *, orderly: bool) -> None:
        sweep(self._store, self._folder, self._names.attachment(self._attachment))

    def _write_own_file(self, number: int, record: Sequence[Bytes]) -> Path:
        path = self._folder / self._names.down_record(self._attachment, number)
        with path.open("wb") as file:
            if self._is_binary:
                file.writelines(encode_binary_file(record))
            else:
                file.write(encode_line(number, b"".join(record)))
        return path


def sweep(store: Store, folder: Path, prefix: str) -> None:
    for path in folder.glob(f"{prefix}*"):
        if path.suffix in (".frames", ".new"):
            path.unlink(missing_ok=True)
    with contextlib.suppress(LinkBroken):  # then the cluster is going, and its keys with it
        store.delete_all(prefix)


class DashboardListener:
    """What a listening socket is to an embedded agent. `JobSite` accepts connections from it."""

    def __init__(self, store: Store, folder: Path, names: Names, pace: Pace = PACE) -> None:
        self._store = store
        self._folder = folder
        self._names = names
        self._pace = pace
        self._connections: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._streams: list[RecordStream] = []
        self._answered: deque[str] = deque(maxlen=100)
        self._closed = threading.Event()
        self._upload_log = UploadLog(folder, names)
        self._wake_ups = WakeUps(self._on_mailbox_read, self._on_dashboard_log)
        self._wake_ups.watch_writes(self._upload_log.path)
        self._watcher = threading.Thread(target=self._watch, name="glue-ray-listener", daemon=True)
        self._watcher.start()

    def accept(self) -> Connection:
        return self._connections.get()

    def close(self) -> None:
        """Give notebooks a moment to collect their last frames, then remove every trace."""
        self._closed.set()
        self._watcher.join(self._pace.linger)
        for stream in self._streams:
            stream.close()
        deadline = time.monotonic() + self._pace.linger + 1
        for stream in self._streams:
            stream.wait_until_finished(max(deadline - time.monotonic(), 0))
        self._wake_ups.close()
        sweep(self._store, self._folder, self._names.prefix)

    def _on_mailbox_read(self) -> None:
        for stream in self._streams:
            stream.looks.wake()

    def _on_dashboard_log(self) -> None:
        if self._upload_log.has_news():
            for stream in self._streams:
                stream.looks.announce()

    def _watch(self) -> None:
        last_handshake = time.monotonic()
        # One handshake makes another likely: the line is bad, or the session is new.
        while not self._closed.wait(
            min(0.02 + (time.monotonic() - last_handshake) / 20, _HANDSHAKE_SECONDS)
        ):
            try:
                data = self._store.get(self._names.handshake)
                if data is not None:
                    last_handshake = time.monotonic()
                    self._store.delete(self._names.handshake)
                    self._answer(Handshake.decode(data))
            except (LinkBroken, ssl.SSLError, ValueError) as error:
                _log.warning("Could not answer a notebook: %s", error)
                self._closed.wait(1)

    def _answer(self, handshake: Handshake) -> None:
        if handshake.attachment in self._answered:
            return
        self._answered.append(handshake.attachment)
        context = context_trusting(handshake.certificate)
        mailboxes = ClusterMailboxes(
            self._store, self._folder, self._names, handshake, self._wake_ups
        )
        stream = RecordStream(mailboxes, self._pace)
        self._streams = [*(s for s in self._streams if not s.wait_until_finished(0)), stream]

        def agree_on_keys() -> None:
            with contextlib.suppress(LinkBroken):
                self._connections.put(secure(stream, context))

        # A notebook that vanishes half way must not hold up the next.
        threading.Thread(target=agree_on_keys, name="glue-ray-tls", daemon=True).start()
