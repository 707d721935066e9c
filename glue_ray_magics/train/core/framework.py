"""What a training library must provide to run under `%%distributed`.

The group, its namespace, output, faults and panel go through these three classes alone. A
`Framework` is in every process and imports its library late. A `Member` is its running part on one
worker. A `Reducer` packs its objects. `train/frameworks.py` lists those that exist.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from glue_ray_magics.common.registry import Registry
    from glue_ray_magics.train.core.messages import Cell, Wait
    from glue_ray_magics.train.core.names import Usage
    from glue_ray_magics.train.core.settings import Setting
    from glue_ray_magics.train.data.shards import Shard
    from glue_ray_magics.train.data.sources import Convert, Source
    from glue_ray_magics.train.worker.host import Host


class Reducer(ABC):
    """Turns a library's objects into pickle recipes. The `Packer` makes one for each value."""

    def __init__(self) -> None:
        # By token. Their values travel beside the pickle, so a snapshot needs to send only those.
        self.variables: dict[str, Any] = {}
        self.met_state = False  # whether it met an object that other names may share
        # Whether it met input that a cell which reads `rank` is likely to have made for one rank.
        self.met_input = False
        self.met_device = False  # whether it met an object that a new mode may leave unusable
        self.words: set[str] = set()  # join the `Usage` of a cell that reads the value

    @abstractmethod
    def reduce(self, obj: Any) -> Any:
        """What `__reduce__` would return, or NotImplemented for an object that is not its own."""


class Member:
    """A framework that has started on one worker. The cell's thread calls it, but for `wait_in`."""

    def imported(self, module: ModuleType) -> None:
        """Called once for each of `Framework.modules`, when its import is complete."""

    def receiving(self, cell: Cell) -> AbstractContextManager[object]:
        """Entered while the session's values are rebuilt for a cell."""
        return contextlib.nullcontext()

    def running(self, cell: Cell) -> AbstractContextManager[object]:
        """Entered around a cell, or around the rest of the cell that first imports the library."""
        return contextlib.nullcontext()

    def names(self) -> dict[str, Any]:
        """Added to the namespace as `running` begins. They must be among `Framework.names`."""
        return {}

    def source_of(
        self, data: Any, batch_size: int | None, convert: Convert | None
    ) -> Source | None:
        """Asked by `shard`, for data of the library's own kinds."""
        return None

    def devices(self) -> int:
        """Asked by `shard`: how many parts of each batch this worker takes."""
        return 1

    def loop_over(self, shard: Shard) -> Iterator[Any] | None:
        """Asked as a cell's own loop begins: its batches, if this library is to run all of it."""
        return None

    def looping(self) -> AbstractContextManager[object]:
        """Entered on all ranks around a cell's own loop over `shard(...)`."""
        return contextlib.nullcontext()

    def dividing(self, counts: list[int]) -> AbstractContextManager[object]:
        """Entered while a cell's own loop works on a batch, of which the parts have these rows."""
        return contextlib.nullcontext()

    def before_exchange(self, purpose: str) -> None:
        """Called on all ranks by `shard.sum` and `shard.gather`, which do not use the links."""

    def visit(self, model: Any) -> None:
        """Called on a guest in place of a cell: take steps in `model`'s fit, if it is ours."""

    def is_usable(self) -> bool:
        """Asked of all ranks after a failure. Unless all say yes in time, the group is replaced."""
        return True

    def wait_in(self, filenames: list[str]) -> Wait | None:
        """What the cell waits for inside the library, going by the files on its stack."""
        return None

    def spins_while_waiting(self) -> bool:
        """Whether a wait that `wait_in` finds keeps a core busy, as NCCL's do."""
        return False

    def is_echo(self, error: BaseException) -> bool:
        """Whether an error says only that another rank has failed."""
        return False

    def hint(self, error: BaseException) -> str | None:
        """Advice to add to an error's message."""
        return None


class Framework(ABC):
    """One training library. It has no state, and is pickled for the workers."""

    name: str
    modules: tuple[str, ...]  # a worker joins when any of these is imported
    names: tuple[str, ...] = ()  # defined on every worker; None unless the member gives a value

    @abstractmethod
    def join(self, host: Host) -> Member:
        """Called on a worker, once. Other ranks may never do so, so it must not wait for them."""

    @abstractmethod
    def reducer(self, registry: Registry) -> Reducer:
        """Called in any process, for each value that is packed."""

    @abstractmethod
    def value_of(self, variable: Any) -> Any:
        """A variable's present value, for packing and snapshots; None if it is not its own."""

    @abstractmethod
    def unpacking(
        self, values: dict[str, Any], registry: Registry, in_place: bool
    ) -> AbstractContextManager[object]:
        """Entered while the reducer's recipes are loaded. `values` holds the variables', by token.

        With `in_place`, an object that `registry` knows is to be updated, not made anew.
        """

    def settings(self) -> list[Setting]:
        """What the library keeps for the whole process, such as its seed. Asked in each process."""
        return []

    def registrations(self) -> dict[str, object]:
        """What users have registered with the library, such as classes that it can then load.

        Unpickling a value repeats its registration. Its key is the same for as long as that is.
        """
        return {}

    def worker_environment(self) -> dict[str, str]:
        """Asked in the session as a group starts: the variables that its workers need."""
        return {}

    def share_gpus(self) -> None:  # noqa: B027 - optional
        """Called where models are made for workers: take no more GPU memory than they need."""

    def prepare_process(self, threads: int) -> None:  # noqa: B027 - optional
        """Called as a worker starts, for what the library reads when it is imported."""

    def needs_all_ranks(self, usage: Usage) -> bool:
        """Asked in the session before each cell: whether all ranks must join before it runs."""
        return False

    def mode_for(self, usage: Usage) -> str | None:
        """Asked in the session before each cell, in case it must run in a special way.

        With a mode, all ranks join before the cell. When the mode changes, they are sent the
        cell's models and variables anew.
        """
        return None
