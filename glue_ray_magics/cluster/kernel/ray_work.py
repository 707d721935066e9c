"""Follows what a cell gives Ray to do, so that an interrupt can free the cluster."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import ray

from glue_ray_magics.cluster import ray_private

_GRACE_SECONDS = 2.0


class RayWork:
    """`SessionKernel` calls `begin_cell`, and `abandon` if that cell is then interrupted."""

    def __init__(self) -> None:
        self.last_use: float | None = None
        self._held_before: set[str] = set()
        ray_private.require_readable_frames()
        ray_private.on_every_use(self._on_use)

    def begin_cell(self) -> None:
        self.last_use = None

    def abandon(self, error: BaseException) -> None:
        """Cancel the tasks that the interrupted cell started or was waiting for."""
        if not ray.is_initialized():
            return
        awaited = []
        for frame in _frames(error):
            awaited += ray_private.awaited_in(frame)
            ray_private.stop_tune_run_in(frame)
        if self.last_use is not None:
            started = ray_private.held_object_ids() - self._held_before
            awaited += ray_private.plain_task_results(started)
        unfinished = _unfinished(list(dict.fromkeys(awaited)), 0)
        _cancel(unfinished, force=False)
        if unfinished:
            threading.Thread(target=_insist, args=[unfinished], daemon=True).start()
        # The traceback that IPython keeps would hold on to actors that no variable holds.
        for cause in _causes(error):
            traceback.clear_frames(cause.__traceback__)
        gc.collect()

    def _on_use(self) -> None:
        if threading.current_thread() is threading.main_thread():
            # Listed only now, so that a cell which leaves Ray alone does not pay for it.
            if self.last_use is None:
                self._held_before = ray_private.held_object_ids()
            self.last_use = time.monotonic()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _frames(error: BaseException) -> list[FrameType]:
    walks = (traceback.walk_tb(cause.__traceback__) for cause in _causes(error))
    return list(dict.fromkeys(frame for walk in walks for frame, _ in walk))


def _unfinished(references: list[Any], seconds: float) -> list[Any]:
    try:
        count = len(references)
        return list(ray.wait(references, num_returns=count, timeout=seconds, fetch_local=False)[1])
    except Exception:
        return references


def _cancel(references: list[Any], *, force: bool) -> None:
    for reference in references:
        # Ray refuses some, such as a forced cancel of an actor's task.
        with contextlib.suppress(Exception):
            ray.cancel(reference, force=force, recursive=True)


def _insist(references: list[Any]) -> None:
    """A task in native code does not see a polite cancel."""
    _cancel(_unfinished(references, _GRACE_SECONDS), force=True)
