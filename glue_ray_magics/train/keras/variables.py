"""Makes the other ranks' variables equal to rank 0's, sending only those that differ."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from glue_ray_magics.keras_state.keras_private import keras_version_of
from glue_ray_magics.train.worker.host import Host

_PURPOSE = "comparing weights"


def tf_variable(variable: Any) -> Any:
    """The TensorFlow variable inside one of Keras 3."""
    if keras_version_of(type(variable)) == 3:
        return variable._value
    return getattr(variable, "_variable", variable)


def form_of(variables: list[Any]) -> list[str]:
    return [f"{variable.dtype.name}{variable.shape}" for variable in variables]


def digest(value: Any) -> int:
    array = np.ascontiguousarray(value)
    is_text = array.dtype == object
    return zlib.crc32(repr(array.tolist()).encode() if is_text else array.view(np.uint8).data)


def synchronise(host: Host, variables: list[Any]) -> bool:
    """Every rank must call this. Rank 0 learns whether all had variables of the same shapes."""
    links = host.links
    values = [variable.numpy() for variable in variables]
    form, digests = form_of(variables), list(map(digest, values))
    if not host.rank.is_chief:
        links.send(_PURPOSE, {0: (form, digests)})
        for position, value in links.receive(_PURPOSE, [0])[0].items():
            variables[position].assign(value)
        return True
    views = dict(zip(links.others, links.receive(_PURPOSE, links.others)))
    stale = {
        other: {n: values[n] for n, mine in enumerate(digests) if theirs[n] != mine}
        if their_form == form
        else {}
        for other, (their_form, theirs) in views.items()
    }
    links.send(_PURPOSE, stale)
    return all(their_form == form for their_form, _ in views.values())
