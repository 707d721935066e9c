"""What can go wrong in distributed training.

TrainingError
  WorkerError      the user's code raised on a worker
  WorkerDiedError  a worker's process or node is gone
  StallError       some ranks wait for another that does not come
  TravelError      a value that the workers need cannot be sent
  DataError        the data does not fit the request or the model
  CheckpointError  a saved trainer cannot be written or read
"""

from __future__ import annotations

from glue_ray_magics.link.errors import GlueRayError


class TrainingError(GlueRayError):
    pass


class WorkerError(TrainingError):
    """An exception on `ranks`. `kind` is its class's name, and `trace` its traceback there.

    A notebook shows only `own_lines` of that, and says so if it `is_shortened`.
    """

    def __init__(
        self,
        message: str,
        ranks: tuple[int, ...] = (),
        kind: str = "",
        trace: str = "",
        own_lines: str | None = None,
        is_shortened: bool = False,
    ):
        super().__init__(message)
        self.ranks = ranks
        self.kind = kind
        self.trace = trace
        self._own_lines = trace if own_lines is None else own_lines
        self._is_shortened = is_shortened
        if trace:
            # A plain script prints the cause above this error.
            self.__cause__ = _RemoteTraceback(f"\n{trace}")

    def _render_traceback_(self) -> list[str]:
        rest = ["", "%tb shows the libraries' frames too."] if self._is_shortened else []
        return [*self._own_lines.splitlines(), *super()._render_traceback_(), *rest]


class _RemoteTraceback(Exception):
    pass


class WorkerDiedError(TrainingError):
    pass


class StallError(TrainingError):
    pass


class TravelError(TrainingError):
    pass


class DataError(TrainingError, ValueError):
    pass


class CheckpointError(TrainingError):
    pass


def name_ranks(ranks: list[int] | tuple[int, ...]) -> str:
    """Such as "rank 1" and "ranks 0, 2"."""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)))}"
