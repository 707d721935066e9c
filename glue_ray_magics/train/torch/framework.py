"""PyTorch as a `Framework`. Importing this does not import it."""

from __future__ import annotations

import importlib.util
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from glue_ray_magics.common.registry import Registry
from glue_ray_magics.train.core.framework import Framework, Member, Reducer
from glue_ray_magics.train.core.names import Usage
from glue_ray_magics.train.core.settings import Setting
from glue_ray_magics.train.torch import pickling, process_state
from glue_ray_magics.transfer import torch_values

if TYPE_CHECKING:
    from glue_ray_magics.train.worker.host import Host


class TorchFramework(Framework):
    """PyTorch, and the libraries that train with it."""

    name = "torch"
    modules = ("torch",)

    def join(self, host: Host) -> Member:
        from glue_ray_magics.train.torch.member import TorchMember

        return TorchMember(host)

    def reducer(self, registry: Registry) -> Reducer:
        return pickling.TorchReducer(registry)

    def value_of(self, variable: Any) -> Any:
        return torch_values.bytes_of(variable) if torch_values.is_tensor(variable) else None

    def unpacking(
        self, values: dict[str, Any], registry: Registry, in_place: bool
    ) -> AbstractContextManager[object]:
        return pickling.unpickling(values, registry, in_place)

    def settings(self) -> list[Setting]:
        return process_state.settings()

    def needs_all_ranks(self, usage: Usage) -> bool:
        return bool(usage.words & pickling.LIBRARIES and importlib.util.find_spec("torch"))
