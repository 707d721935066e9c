"""Makes a cell's `torch.save` write once, to the session's disk, and `torch.load` read there.

Scripts save on all ranks, on rank 0 alone, or to a file for each rank, and no rank can tell which.
So the others wait briefly for rank 0 to say that it has the same path, and otherwise write.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any, Callable

import torch

from glue_ray_magics.train.torch import callers
from glue_ray_magics.train.worker.host import Host

_CLAIM_SECONDS = 5.0
_KNOWS_ITS_RANK = {"rank", "get_rank", "RANK", "local_rank", "global_rank", "process_index"}


class Files:
    """The member installs it, and gives it each cell's words; None between cells."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._pid = os.getpid()
        self.words: frozenset[str] | None = None

    def install(self) -> None:
        save, load = torch.save, torch.load

        @functools.wraps(save)
        def shared_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            if not self._is_for_the_session(f):
                return save(obj, f, *args, **kwargs)  # type: ignore[no-any-return]
            return self._save(os.fspath(f), lambda path: save(obj, path, *args, **kwargs))

        @functools.wraps(load)
        def shared_load(f: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_for_the_session(f):
                f = self._host.files.local_copy(os.fspath(f))
            return load(f, *args, **kwargs)

        for module in (torch, torch.serialization):
            module.save, module.load = shared_save, shared_load

    def _is_for_the_session(self, file: Any) -> bool:
        """A library also lists and deletes what it saves, so its files stay on its own node."""
        is_path = isinstance(file, (str, os.PathLike))
        is_in_cell = self.words is not None and os.getpid() == self._pid
        return is_path and is_in_cell and callers.is_users(sys._getframe(2))

    def _save(self, path: str, write: Callable[[str], None]) -> None:
        rank = self._host.rank
        key = (path, rank.gate.begun, rank.count((path, rank.gate.begun)))
        others = range(1, rank.size) if rank.is_chief else ()
        if not (rank.is_chief or self._is_named_for_this_rank(path)) and self._is_claimed(key):
            rank.receive(0, ("saved", key))
            return
        for other in others:
            rank.sender()(other, ("saving", key), None)
        with rank.doing("saving"):
            stage = self._host.files.stage(path)
            write(stage.path)
            stage.publish()
            stage.discard()
        for other in others:
            rank.sender()(other, ("saved", key), None)

    def _is_named_for_this_rank(self, path: str) -> bool:
        if not (self.words or frozenset()) & _KNOWS_ITS_RANK:
            return False
        name = os.path.basename(path)
        numbers = map(int, re.findall(r"\d+", name))
        return self._host.rank.index in numbers and "epoch" not in name.lower()

    def _is_claimed(self, key: object) -> bool:
        mailbox, claim = self._host.rank.mailbox, ("saving", key)
        # Short waits, since an interrupt cannot break one.
        tries = range(int(_CLAIM_SECONDS / 0.1))
        return any(mailbox.take_all(lambda each: each[-1] == claim, 0.1) for _ in tries)
