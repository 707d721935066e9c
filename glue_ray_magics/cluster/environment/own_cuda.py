"""Keeps the head's versions from replacing a node's own CUDA build of TensorFlow.

A head has no GPU as a rule, so its TensorFlow says nothing about what suits a node's drivers.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from glue_ray_magics.cluster.environment.inventory import Distribution, Inventory, canonical_name
from glue_ray_magics.cluster.environment.pip_internals import parse_requirement
from glue_ray_magics.cluster.environment.requirements import (
    TENSORFLOW_NAMES,
    admits,
    dependencies,
)

_DRIVER = "/proc/driver/nvidia"
_NAME = re.compile(r"[\w.-]*")


def for_this_node(asked: Sequence[str], pins: Sequence[str], installed: Inventory) -> list[str]:
    """What to install. `asked` is what the user typed, and `pins` has the head's exact versions."""
    own = _cuda_build(installed)
    if own is None or not any(map(is_tensorflow, [*asked, *pins])):
        return [*asked, *pins]
    others = [text for text in asked if not is_tensorflow(text)]
    wanted = [parse_requirement(text) for text in asked if is_tensorflow(text)]
    # The head has chosen these to go with its own TensorFlow.
    pins = [pin for pin in pins if not is_tensorflow(pin) and _name(pin) != "tf-keras"]
    pins = [pin for pin in pins if not _name(pin).startswith("nvidia-")]
    is_kept = all(admits(each, own) for each in wanted)
    if is_kept:
        pins = [pin for pin in pins if _suits(own, pin)]
    for each in wanted:
        each.name = "tensorflow"
        if not is_kept:  # The user's own version wins, with the libraries that go with it.
            each.extras.add("and-cuda")
    return [*others, *(map(str, wanted) if wanted else ["tensorflow"]), *pins]


def is_tensorflow(text: str) -> bool:
    """A wheel that the user has named is not: it is taken as it is."""
    try:
        return _name(text) in TENSORFLOW_NAMES and not parse_requirement(text).url
    except ValueError:
        return False


def _cuda_build(installed: Inventory) -> Distribution | None:
    """CUDA's libraries come as packages, or with an image that a GPU's driver is mounted into."""
    has_cuda = any(each.name.startswith("nvidia-cudnn") for each in installed)
    return installed.get("tensorflow") if has_cuda or os.path.exists(_DRIVER) else None


def _suits(own: Distribution, pin: str) -> bool:
    name, _, version = pin.partition("==")
    pinned = Distribution(name, version, own.location)
    bounds = (each for each in dependencies(own, "") if canonical_name(each.name) == name)
    return all(admits(each, pinned) for each in bounds)


def _name(text: str) -> str:
    found = _NAME.match(text.strip())
    return canonical_name(found[0]) if found else ""
