"""How the notebook's records get to a job's agent and back, several requests at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from glue_ray_magics.backends.jobs.dashboard import Dashboard
from glue_ray_magics.link.dashboard.outbox import Capacity
from glue_ray_magics.link.dashboard.record_stream import start_thread
from glue_ray_magics.link.dashboard.wire import Names, decode_file, decode_lines
from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.link.frames import Bytes, LinkBroken

# Proxies commonly refuse a request of more than 1 MB.
CAPACITY = Capacity(999_000, window_bytes=64 * 2**20, window_records=96, posts_at_once=12)
# Where they do not, this takes a quarter less CPU. Larger posts gain nothing more, and at 8 MB
# Ray takes fresh pages for every copy, which doubles it. The window lasts for two looks.
LARGE_CAPACITY = Capacity(3_000_000, window_bytes=128 * 2**20, window_records=96, posts_at_once=8)
_FULL_POSTS_BEFORE_PROBE = 8
_FETCHES_AT_ONCE = 8
_FETCHES_LEFT_AT_A_LOOK = 4  # these keep the line busy while the list is read


@dataclass
class _Listed:
    """A record that the agent has listed, and the stream has yet to be given."""

    number: int
    content: bytes  # empty if it has a file of its own
    fetch: Future[Bytes] | None = None


class NotebookMailboxes:
    """`Mailboxes` for the notebook's `RecordStream`: it uploads packages, and reads log files."""

    def __init__(self, dashboard: Dashboard, node_id: str, names: Names, attachment: str) -> None:
        self._dashboard = dashboard
        self._node_id = node_id
        self._names = names
        self._attachment = attachment
        self.capacity = CAPACITY
        self._full_posts = itertools.count(1)
        self._has_probed = False
        self._unreleased: set[int] = set()
        self._listed: deque[_Listed] = deque()

    def post(self, number: int, record: Sequence[Bytes]) -> None:
        self._unreleased.add(number)
        self._dashboard.put_package(self._names.up_record(self._attachment, number), *record)
        overhead = sum(map(len, record)) - CAPACITY.payload_bytes
        if overhead >= 0 and next(self._full_posts) == _FULL_POSTS_BEFORE_PROBE:
            self._try_larger_posts(overhead)

    def collect(self, number: int) -> Iterator[Bytes]:
        first_new = number + len(self._listed)
        lines = decode_lines(self._read_list(), first_new)
        for expected, (found, record) in enumerate(lines, first_new):
            if found != expected:
                raise LinkBroken("a record is missing from the cluster's log folder")
            self._listed.append(_Listed(found, record))

        has_waited = False
        while self._listed:
            files_left = self._start_fetches()
            fetch = self._listed[0].fetch
            if fetch and not fetch.done():
                if has_waited and files_left <= _FETCHES_LEFT_AT_A_LOOK:
                    return
                has_waited = True
            record = self._listed.popleft().content
            yield fetch.result() if fetch else record

    def release(self, count: int) -> None:
        self._unreleased -= {each for each in self._unreleased.copy() if each < count}

    def close(self, *, orderly: bool) -> None:
        if not orderly:
            # If the agent is gone, nobody else will remove these.
            names = [self._names.up_record(self._attachment, each) for each in self._unreleased]
            probes = [self._names.probe(self._attachment)] if self._has_probed else []
            self._dashboard.expire_packages(names + probes)

    def _try_larger_posts(self, overhead: int) -> None:
        """With a body that nobody reads, since a record that is refused would break the stream."""
        self._has_probed = True
        name = self._names.probe(self._attachment)
        with contextlib.suppress(LinkBroken, GlueRayError):
            self._dashboard.put_package(name, bytes(LARGE_CAPACITY.payload_bytes + overhead))
            self.capacity = LARGE_CAPACITY
            self._dashboard.put_package(name, b".")  # The key stays until the attachment ends.

    def _read_list(self) -> bytes:
        return self._dashboard.log_file(self._node_id, self._names.down_list(self._attachment))

    def _start_fetches(self) -> int:
        """Returns the number of listed records that have files of their own."""
        files = [each for each in self._listed if not each.content]
        for each in itertools.islice(files, _FETCHES_AT_ONCE):
            if not each.fetch:
                each.fetch = Future()
                start_thread("link-fetch", self._run_fetch, each.number, each.fetch)
        return len(files)

    def _run_fetch(self, number: int, fetch: Future[Bytes]) -> None:
        try:
            fetch.set_result(self._fetch(number))
        except Exception as error:
            fetch.set_exception(error)

    def _fetch(self, number: int) -> Bytes:
        try:
            return self._read_record(number)
        except LinkBroken:
            self._read_list()  # Raises if the line is down, or the agent has gone.
        try:
            return self._read_record(number)
        except LinkBroken:
            # Something on the way limits or alters answers. The next attachment asks for text.
            self._dashboard.passes_binary_files = False
            raise

    def _read_record(self, number: int) -> Bytes:
        name = self._names.down_record(self._attachment, number)
        return decode_file(self._dashboard.large_log_file(self._node_id, name), number)
