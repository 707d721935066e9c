"""The agent's numbered log of everything that the notebook has yet to confirm.

The newest entries are in memory. When the notebook is away or behind, older ones move to files,
and beyond the bound (or on a full disk) they are dropped and read as a gap. Essential entries,
such as a reply, are never dropped, so a cell always ends.
"""

from __future__ import annotations

import contextlib
import io
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from glue_ray_magics.link.frame_kinds import ENTRY_NUMBER, Gap
from glue_ray_magics.link.frames import BadFrame, Frame, read_frame

MEMORY_BYTES = 8 * 2**20
DISK_BYTES = 256 * 2**20
_BATCH_BYTES = 2**20
_ENTRY_OVERHEAD_BYTES = 1024


class _Entry(NamedTuple):
    """An entry that is in memory."""

    frame: Frame
    size: int
    essential: bool


@dataclass
class _Segment:
    """A run of entries that has left memory, up to the one numbered `last`."""

    last: int
    essentials: list[Frame]
    size: int
    path: Path | None  # None once its ordinary entries are dropped


def number_of(frame: Frame) -> int:
    return int(frame.body[ENTRY_NUMBER])


class MessageLog:
    """The agent and its relay append; `Attachments` reads, and releases what is confirmed."""

    def __init__(
        self,
        folder: Path,
        memory_bytes: int = MEMORY_BYTES,
        disk_bytes: int = DISK_BYTES,
        on_entry: Callable[[Frame], None] = lambda frame: None,
    ) -> None:
        self._on_entry = on_entry  # hears of each entry in order, before any reader can
        self._folder = folder
        self._memory_limit = memory_bytes
        self._disk_limit = disk_bytes
        self._changed = threading.Condition()
        self._recent: deque[_Entry] = deque()
        self._recent_bytes = 0
        self._segments: deque[_Segment] = deque()
        self.last = 0
        self.released = 0

    def append(self, frame: Frame, *, essential: bool = False) -> int:
        size = _ENTRY_OVERHEAD_BYTES + sum(len(buffer) for buffer in frame.buffers)
        with self._changed:
            self.last += 1
            frame.body[ENTRY_NUMBER] = self.last
            self._on_entry(frame)
            if self._recent_bytes > self._memory_limit:
                self._spill()
            self._recent.append(_Entry(frame, size, essential))
            self._recent_bytes += size
            self._changed.notify_all()
            return self.last

    def read(self, after: int, timeout: float) -> list[Frame]:
        """The next entries, or none after `timeout`. A `Gap` stands for dropped ones."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.last > after, timeout):
                return []
            if after < self.released:
                return [_gap(after, self.released)]
            for segment in self._segments:
                if segment.last > after:
                    return self._read_segment(segment, after)
            batch: list[Frame] = []
            size = 0
            for entry in islice(self._recent, len(self._recent) - (self.last - after), None):
                batch.append(entry.frame)
                size += entry.size
                if size >= _BATCH_BYTES:
                    break
            return batch

    def release(self, through: int) -> None:
        """Forget the entries that the notebook has shown."""
        with self._changed:
            self.released = max(self.released, min(through, self.last))
            while self._segments and self._segments[0].last <= self.released:
                _drop_file(self._segments.popleft())
            while self._recent and number_of(self._recent[0].frame) <= self.released:
                self._recent_bytes -= self._recent.popleft().size
            self._changed.notify_all()

    def wait_until_released(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.released >= self.last, timeout)

    def _spill(self) -> None:
        entries = []
        while self._recent and self._recent_bytes > self._memory_limit // 2:
            entries.append(self._recent.popleft())
            self._recent_bytes -= entries[-1].size
        last = number_of(entries[-1].frame)
        path = self._folder / f"messages-{last}"
        essentials = [entry.frame for entry in entries if entry.essential]
        segment = _Segment(last, essentials, sum(entry.size for entry in entries), path)
        self._segments.append(segment)
        try:
            with path.open("wb") as file:
                for entry in entries:
                    file.writelines(entry.frame.pieces())
        except OSError:
            _drop_file(segment)
        stored = [each for each in self._segments if each.path]
        excess = sum(each.size for each in stored) - self._disk_limit
        for oldest in stored:
            if excess <= 0:
                break
            excess -= oldest.size
            _drop_file(oldest)

    def _read_segment(self, segment: _Segment, after: int) -> list[Frame]:
        if segment.path:
            try:
                return [frame for frame in _load(segment.path) if number_of(frame) > after]
            except (OSError, BadFrame):
                _drop_file(segment)
        # One gap covers a whole run of dropped segments.
        for later in self._segments:
            if later.last <= after:
                continue
            if later.path:
                break
            for frame in later.essentials:
                if number_of(frame) == after + 1:
                    return [frame]
                if number_of(frame) > after:
                    return [_gap(after, number_of(frame) - 1)]
            segment = later
        return [_gap(after, segment.last)]


def _gap(after: int, through: int) -> Frame:
    return Gap(seq=through, count=through - after).to_frame()


def _drop_file(segment: _Segment) -> None:
    if segment.path:
        with contextlib.suppress(OSError):
            segment.path.unlink()
    segment.path = None


def _load(path: Path) -> list[Frame]:
    data = path.read_bytes()
    stream = io.BytesIO(data)

    def read_exactly(size: int) -> bytes:
        piece = stream.read(size)
        if len(piece) < size:
            raise BadFrame(f"{path} is cut short")
        return piece

    frames = [read_frame(read_exactly)]
    while stream.tell() < len(data):
        frames.append(read_frame(read_exactly))
    return frames
