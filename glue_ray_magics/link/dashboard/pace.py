"""When a record stream looks for the other side's records.

Ray has no request that waits for news, and one look at a log file costs the cluster about as much
CPU as a trivial cell. So looks slow down as a conversation goes quiet, are rare while an upload
needs the CPU, and follow a request at about the time when its whole answer is likely to be there.
"""

from __future__ import annotations

import math
import threading
import time
from dataclasses import dataclass

_UPLOAD_BEGUN_SECONDS, _UPLOADING_SECONDS = 0.06, 0.5
_RUNNING_DRY_SECONDS = 0.1  # the sender may be waiting for answers before it writes more
_CATCHING_UP_SECONDS = 0.015  # a look sooner than this after an upload finds nothing
_ANNOUNCED_SECONDS = 0.1  # between looks, only in case an announcement is missed
_LIVELY_SECONDS = 0.2  # after more quiet than this, the other side may be waiting to be woken
_LEAST_ANSWER_SECONDS, _FIRST_ANSWER_SECONDS, _MOST_ANSWER_SECONDS = 0.002, 0.015, 0.04
# These two balance when about one first look in eight comes too early.
_SOONER, _LATER = 0.98, 1.15
_NEAR_MISS_LOOKS = 2
_REST_IN_ANSWERS = 1.5


@dataclass(frozen=True)
class Pace:
    """One side's times, in seconds."""

    asks: bool  # whether this side sends the requests
    fastest: float  # between looks, just after a request
    streaming: float  # between looks, while output flows long after a request
    slowest: float
    linger: float  # how long a closed stream waits for the other side to collect the rest
    keep_alive: float = 6.0
    silence: float = 22.0
    slowest_if_woken: float = 0.0  # once `Looks.wake` has shown that posts are announced


class Looks:
    """The timetable of one `RecordStream`'s collector. The stream's threads say what happens."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._changed = threading.Condition()
        self._slowest = pace.slowest
        self._last_request = self._last_data = time.monotonic()
        self._usual = 0.0  # when the next look is due, unless there is an appointment
        self._appointment: float | None = None
        self._announced_until = 0.0
        self._uploads = 0
        self._upload_began = self._last_uploaded = -math.inf
        self._found_data = self._was_lively = False
        self._answer_seconds = _FIRST_ANSWER_SECONDS
        self._looks_since_request = self._looks_needed = 0

    def wait(self) -> None:
        """Called after each look. Returns when the next is due."""
        with self._changed:
            self._usual = time.monotonic() + self._pause()
            while (left := (self._appointment or self._usual) - time.monotonic()) > 0:
                self._changed.wait(left)
            self._appointment, self._found_data = None, False
            self._looks_since_request += 1

    def look_now(self) -> None:
        with self._changed:
            self._look_within(0)

    def wake(self) -> None:
        """The other side may have posted."""
        with self._changed:
            self._slowest = max(self._pace.slowest, self._pace.slowest_if_woken)
            # While posts are announced, a look now would only slow the read that has woken us.
            is_announced = time.monotonic() < self._announced_until
            self._look_within(_ANNOUNCED_SECONDS if is_announced else 0)

    def announce(self) -> None:
        """The other side has posted, and its next posts will probably be announced too."""
        self._announced_until = time.monotonic() + 2 * self._pace.keep_alive
        self.look_now()

    def on_data(self) -> None:
        with self._changed:
            self._found_data = True
            self._looks_needed = self._looks_since_request
            self._last_data = time.monotonic()
            if not self._pace.asks:
                self._last_request = self._last_data

    def on_posting(self, *, is_large: bool, is_followed: bool) -> None:
        """A record with a payload is about to be posted, and perhaps more bytes wait behind it."""
        with self._changed:
            now = time.monotonic()
            if self._pace.asks:
                self._learn_from_last_answer()
                if not self._uploads and now - self._last_uploaded > _UPLOADING_SECONDS:
                    self._upload_began = now
                self._uploads += is_large
                self._was_lively = not self._uploads and now - self._last_data < _LIVELY_SECONDS
                self._last_request = now
                if not self._uploads:
                    # From the post's start, so that on a long line the look travels just behind it.
                    self._look_within(self._answer_seconds)
                else:
                    longest = _UPLOADING_SECONDS if is_followed else _RUNNING_DRY_SECONDS
                    self._look_within(min(self._pause_in_upload(), longest))
            self._last_data = now

    def on_posted(self, *, is_large: bool) -> None:
        with self._changed:
            self._last_data = time.monotonic()
            if not self._pace.asks:
                if self._last_data > self._announced_until:
                    self._look_within(self._pace.streaming)
                return
            self._uploads -= is_large
            self._last_request = self._last_data
            if is_large:
                self._last_uploaded = self._last_data
            if not self._uploads and not (self._was_lively and self._appointment):
                self._look_within(_CATCHING_UP_SECONDS if is_large else 0)

    def _look_within(self, seconds: float) -> None:
        self._appointment = min(self._appointment or math.inf, time.monotonic() + seconds)
        self._changed.notify()

    def _learn_from_last_answer(self) -> None:
        if self._was_lively and 1 <= self._looks_needed <= _NEAR_MISS_LOOKS:
            seconds = self._answer_seconds * (_SOONER if self._looks_needed == 1 else _LATER)
            self._answer_seconds = min(max(seconds, _LEAST_ANSWER_SECONDS), _MOST_ANSWER_SECONDS)
        self._looks_since_request = self._looks_needed = 0

    def _pause_in_upload(self) -> float:
        """Short at first: a transfer sends little until it has heard that its chunks arrive."""
        lasted = time.monotonic() - self._upload_began
        return min(max(lasted, _UPLOAD_BEGUN_SECONDS), _UPLOADING_SECONDS)

    def _pause(self) -> float:
        if self._uploads:
            return self._pause_in_upload()
        pace, now = self._pace, time.monotonic()
        is_prompt = self._was_lively and 1 <= self._looks_since_request <= _NEAR_MISS_LOOKS
        is_answered = is_prompt and self._found_data
        pause = max(
            pace.fastest,
            _ANNOUNCED_SECONDS if now < self._announced_until else 0,
            # That was probably the whole answer, and another look would slow the next request.
            _REST_IN_ANSWERS * self._answer_seconds if is_answered else 0,
            min((now - self._last_request) / 20, pace.streaming),
            (now - self._last_data) / 10,
        )
        return min(pause, self._slowest)
