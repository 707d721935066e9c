"""Has all ranks go through a Ray dataset's windows together, each loading its rows of the next."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future, wait
from typing import Any, Callable, NamedTuple

from glue_ray_magics.train.core.rank import WAKE_SECONDS, Rank
from glue_ray_magics.train.data.blocks import Window
from glue_ray_magics.train.errors import DataError


class _News(NamedTuple):
    """What each rank tells the others between two windows."""

    layout: Any  # of the rows that it has loaded
    coming: Window | None  # from rank 0: the window after that one
    error: BaseException | None


def loaded(
    rank: Rank,
    plan: Iterator[Window],
    load: Callable[[Window], Any],
    layout_of: Callable[[Any], Any],
) -> Generator[tuple[Window, Any, list[Any]], None, None]:
    """Each window, this rank's rows of it, and the layouts of the ranks' rows.

    Only rank 0 reads `plan`. An error on any rank is raised on all.
    """

    def next_window() -> Window | None:
        return next(plan, None) if rank.is_chief else None

    window, loading, planning = None, _begin(lambda: None), _begin(next_window)
    while True:
        while wait([loading, planning], WAKE_SECONDS).not_done:
            rank.check_group()  # The blocks may have gone with a node.
        error = loading.exception() or planning.exception()
        rows, coming = (None, None) if error else (loading.result(), planning.result())
        mine = _News(None if rows is None else layout_of(rows), coming, error and _portable(error))
        views: list[_News] = rank.exchange("a window of rows", mine)
        if error := error or next((view.error for view in views if view.error), None):
            raise error
        coming = views[0].coming
        if coming is not None:
            loading, planning = _begin(load, coming), _begin(next_window)
        if window is not None:
            yield window, rows, [view.layout for view in views if view.layout is not None]
        if coming is None:
            return
        window = coming


def _begin(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """In a thread that nothing waits for, if the pass is given up."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="input", daemon=True).start()
    return future


def _portable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return DataError(f"{type(error).__name__}: {error}")
    return copy
