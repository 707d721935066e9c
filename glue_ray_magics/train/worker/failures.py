"""Makes an error on one rank the error of all, so that a cell's `try` acts alike everywhere."""

from __future__ import annotations

import pickle
import traceback
from dataclasses import dataclass
from typing import Any

from glue_ray_magics.train.core.links import PeerFailedError
from glue_ray_magics.train.core.rank import GroupChangedError
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.worker.host import Host

_ECHO = "glue_ray_is_echo"
_SETTLED = "glue_ray_is_settled"


@dataclass(frozen=True)
class _Account:
    """What one rank tells the others after a failure."""

    pickled: bytes | None  # its own error; None if it only lost a peer
    text: str
    goes_on: bool


def is_echo(error: BaseException) -> bool:
    """Whether an error is, or is a copy of, another rank's."""
    if isinstance(error, GroupChangedError):
        return True
    # A framework may have wrapped it, keeping only its text.
    return hasattr(error, _ECHO) or PeerFailedError.__name__ in "".join(
        traceback.format_exception_only(type(error), error)
    )


def concerns_peers(host: Host, error: BaseException) -> bool:
    """Whether an error may only be the mark of another rank's failure or death."""
    is_open = isinstance(error, Exception) and _SETTLED not in vars(error)
    return is_open and (host.links.lost_a_peer or isinstance(error, TrainingError))


def mark_settled(error: BaseException) -> BaseException:
    """For one that must pass through a library before `settle` meets it again."""
    vars(error)[_SETTLED] = True
    return error


def settle(host: Host, error: BaseException, goes_on: bool = False) -> tuple[BaseException, bool]:
    """Every rank must call this once its own work, or its wait for another, has failed.

    Returns the error to raise, and whether rank 0 `goes_on` instead. Raises `GroupChangedError`
    if a worker has been lost.
    """
    if vars(error).pop(_SETTLED, False):
        return error, False
    is_own = not host.links.lost_a_peer or isinstance(error, KeyboardInterrupt)
    host.links.close()
    mine = _Account(_pickled(error) if is_own else None, repr(error), goes_on)
    if isinstance(error, KeyboardInterrupt):
        host.rank.announce("a failure", mine)  # The others may have been interrupted already.
        return error, False
    host.rank.check_group()
    accounts: list[_Account] = host.rank.exchange("a failure", mine)
    first = next((account for account in accounts if account.pickled is not None), None)
    if not is_own and first is not None:
        error = _rebuilt(first, host.workspace.namespace)
        setattr(error, _ECHO, True)
    return error, accounts[0].goes_on and not isinstance(error, KeyboardInterrupt)


def _pickled(error: BaseException) -> bytes:
    cls = type(error)
    try:
        # Each rank has its own copy of a class from the notebook, which is what it catches.
        return pickle.dumps((cls.__name__, error.args) if cls.__module__ == "__main__" else error)
    except Exception:
        return b""


def _rebuilt(account: _Account, namespace: dict[str, Any]) -> BaseException:
    try:
        found = pickle.loads(account.pickled or b"")
        cls = type(found) if isinstance(found, BaseException) else namespace[found[0]]
        error: BaseException = found if isinstance(found, cls) else cls.__new__(cls, *found[1])
    except Exception:
        return PeerFailedError(account.text)
    return error
