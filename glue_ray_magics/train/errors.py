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
    """An exception on `ranks`. `kind` is its class's name, and `trace` its traceback there."""

    def __init__(self, message: str, ranks: tuple[int, ...] = (), kind: str = "", trace: str = ""):
        super().__init__(message)
        self.ranks = ranks
        self.kind = kind
        self.trace = trace
        if trace:
            # A plain script prints the cause above this error.
            self.__cause__ = _RemoteTraceback(f"\n{trace}")

    def _render_traceback_(self) -> list[str]:
        return [*self.trace.splitlines(), *super()._render_traceback_()]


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
