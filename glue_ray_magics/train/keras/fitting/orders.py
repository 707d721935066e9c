"""What the leader tells the followers, during one call of `fit`, `evaluate` or `predict`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any, Union

from glue_ray_magics.train.data.feed import Layout

ORDER, REPLY = "the next order", "the answer to an order"


class Kind(Enum):
    """Which of a model's steps. The values are Keras's words."""

    TRAIN = "train"
    TEST = "test"
    PREDICT = "predict"


@dataclass(frozen=True)
class Form:
    """What a step is traced for: a batch's nesting, with a `Layout` in the place of each array."""

    kind: Kind
    nesting: Any
    layouts: tuple[Layout, ...]
    first_rows: int  # those of the first batch


@dataclass(frozen=True)
class Trace:
    """Trace a step and keep it under `key`, unless that is done. The followers then answer."""

    key: str
    form: Form
    settings: list[dict[str, Any]]  # each layer's, which a callback may have changed
    random_state: Any  # for layers that the trace builds
    sample: Any = None  # inputs to build the model with, where the form leaves a length open


@dataclass(frozen=True)
class Build:
    """Run a step on this whole batch, only so that the model makes its weights."""

    kind: Kind
    data: Any


@dataclass(frozen=True)
class WarmUp:
    """Run a step on these rows alone, so that TensorFlow optimises it while the leader checks."""

    key: str
    part: list[Any]


@dataclass(frozen=True)
class Synchronise:
    """Take the leader's values of a step's variables; with no key, of the model's weights."""

    key: str | None


@dataclass(frozen=True)
class Advance:
    """Take the next step from the feed that all ranks read."""

    kind: Kind
    starts_epoch: bool


@dataclass(frozen=True)
class Collect:
    """Send the leader this rank's part of the feed's step."""


@dataclass(frozen=True)
class Run:
    """Run a step on `part`, or on this rank's part of the feed's step."""

    key: str
    counts: list[int]
    part: list[Any] | None
    in_blocks: bool
    is_trial: bool
    wants_outputs: bool
    is_replay: bool = False  # of a step that a loss has undone


@dataclass(frozen=True)
class Hook:
    """Call a hook of the callbacks that run on each rank, and say whether one asks to stop."""

    name: str
    arguments: tuple[Any, ...]
    number: int  # After a loss, the leader cannot know who has had its latest order.


@dataclass(frozen=True)
class Admit:
    """Regroup, to take in the guests that are ready."""


@dataclass(frozen=True)
class End:
    """The call's result, and all else that it changed on the leader."""

    result: Any
    stop_training: bool
    settings: list[dict[str, Any]]
    random_state: Any
    plain_state: Any


Order = Union[Trace, Build, WarmUp, Synchronise, Advance, Collect, Run, Hook, Admit, End]
