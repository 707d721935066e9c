"""A session's two timeouts.

They run on the monotonic clock, which stands still while a machine sleeps.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from glue_ray_magics.cluster.agent.site import Ending
from glue_ray_magics.link.spec import IDLE_MINUTES, KEPT_IDLE_MINUTES, SessionSpec


class Lifetime:
    """The agent notes activity here, and calls `check` a few times a second."""

    def __init__(self, spec: SessionSpec, clock: Callable[[], float] = time.monotonic) -> None:
        self._spec = spec
        self._clock = clock
        self._began = self._last_active = clock()

    @property
    def idle_minutes(self) -> float:
        if self._spec.idle_timeout is not None:
            return self._spec.idle_timeout
        return KEPT_IDLE_MINUTES if self._spec.keep else IDLE_MINUTES

    def note_activity(self) -> None:
        self._last_active = self._clock()

    def idle_seconds_left(self) -> float:
        return self._last_active + 60 * self.idle_minutes - self._clock()

    def seconds_left(self) -> float:
        return self._began + 60 * self._spec.timeout - self._clock()

    def check(self) -> Ending | None:
        if self.seconds_left() <= 0:
            return Ending(f"it reached its %timeout of {self._spec.timeout:g} minutes")
        if self.idle_seconds_left() <= 0:
            return Ending(f"no cell ran for its %idle_timeout of {self.idle_minutes:g} minutes")
        return None
