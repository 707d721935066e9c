"""What a cell's own loop adds up over one rank's rows: `shard.sum` and `shard.gather`."""

from __future__ import annotations

import functools
import hashlib
import numbers
import operator
from collections.abc import Mapping
from typing import Any

from glue_ray_magics.train.core.messages import Cell
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.worker import own_values
from glue_ray_magics.train.worker.host import Host
from glue_ray_magics.train.worker.members import Members

_MOST_DEPTH = 3
_MOST_ITEMS = 1000


def gather_from_ranks(host: Host, members: Members, value: Any) -> list[Any]:
    """Every rank's value, in rank order. All ranks must call it."""
    return _exchange(host, members, "shard.gather", value)


def sum_over_ranks(host: Host, members: Members, value: Any) -> Any:
    """The sum of every rank's number, array or tensor, or of each in a tuple, list or dict."""
    return _added(_exchange(host, members, "shard.sum", value))


def _exchange(host: Host, members: Members, purpose: str, value: Any) -> list[Any]:
    packer = host.workspace.new_packer
    for member in members:
        member.before_exchange(purpose)
    values = []
    for packed in host.rank.exchange(purpose, packer().pack(value)):
        loaded, failed = packer().unpack({"": packed}, in_place=False)
        if failed:
            raise failed[""]
        values.append(loaded[""])
    return values


def _added(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _added([value[key] for value in values if key in value]) for key in keys}
    if isinstance(first, (list, tuple)) and len(set(map(len, values))) == 1:
        sums = [_added(list(items)) for items in zip(*values)]
        return sums if isinstance(first, list) else tuple(sums)
    if not all(isinstance(value, numbers.Number) or hasattr(value, "dtype") for value in values):
        raise TrainingError(
            "shard.sum adds numbers, arrays and tensors, alone or in dictionaries and in lists of "
            f"one length. Use shard.gather for this {type(first).__name__}."
        )
    return functools.reduce(operator.add, values)


def digests(namespace: dict[str, Any], cell: Cell, assigned: set[str]) -> dict[str, bytes]:
    """Of the numbers that the cell may have added up. The session names those that differ."""
    found, own = {}, own_values.names_in_cell(cell.source, namespace)
    for name in (assigned | cell.usage.reads) & namespace.keys() - own:
        if not name.startswith("_") and (values := _numbers(namespace[name], _MOST_DEPTH)):
            text = " ".join(f"{value:.5g}" for value in values)
            found[name] = hashlib.sha1(text.encode(), usedforsecurity=False).digest()
    return found


def _numbers(value: Any, depth: int) -> list[float]:
    if isinstance(value, (int, float)):
        return [float(value)] if abs(value) < 1e300 else []
    if type(value).__module__.partition(".")[0] in ("numpy", "torch"):
        is_number = getattr(value, "shape", None) == () and not getattr(value, "requires_grad", 0)
        return _numbers(value.item(), 0) if is_number and not getattr(value, "is_meta", 0) else []
    if depth and isinstance(value, (list, tuple, dict)):
        items = list(value.values() if isinstance(value, dict) else value)[-_MOST_ITEMS:]
        return [number for item in items for number in _numbers(item, depth - 1)]
    return []
