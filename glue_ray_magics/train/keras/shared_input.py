"""Has every rank load a part of what Keras reads on rank 0, during one call."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf

from glue_ray_magics.keras_state.keras_private import ancestry
from glue_ray_magics.train.core.messages import PanelNote
from glue_ray_magics.train.core.rank import Rank
from glue_ray_magics.train.data import copies
from glue_ray_magics.train.data.loading import Loader, Opener
from glue_ray_magics.train.data.shared_reader import SharedReader, read_alone
from glue_ray_magics.train.keras import inputs, sequences, shared_maps, tf_private

# Layers, variables, pipelines and `tf.function`s; Keras 3's seeds and older releases' functions.
_LIVE = {"Trackable", "Layer", "Variable", "SeedGenerator", "Function"}
LIBRARY = copies.Library(
    is_live=lambda value: not _LIVE.isdisjoint(ancestry(value)),
    random_state=lambda: [generator.getstate() for generator in tf_private.seed_generators()],
)


class SharedInput:
    """Every rank makes one for a call, and gives it the call's inputs."""

    def __init__(self, rank: Rank, namespace: dict[str, Any]) -> None:
        self._rank = rank
        self._namespace = namespace
        self._stack = contextlib.ExitStack()
        self._own: dict[str, copies.Original] = {}
        self._obstacle: str | None = None  # why a costly stage of a pipeline is left to rank 0

    def share(self, name: str, data: Any) -> Any:
        """What Keras is to read in the place of `data`. `name` is the same on every rank."""
        if inputs.is_indexed(data):
            self._serve(name, data)
            reader = self._reader(name, data, sequences.opener, sequences.AHEAD)
            self._stack.enter_context(sequences.shared(data, reader))
        elif isinstance(data, tf.data.Dataset):
            self._serve(name, None)
            if self._rank.is_chief and self._rank.size > 1:
                ahead = max(16, 4 * self._rank.size)
                data, obstacle = shared_maps.shared(
                    data, lambda calls, opener: self._reader(name, calls, opener, ahead)
                )
                self._obstacle = obstacle or self._obstacle
        return data

    def close(self) -> None:
        self._stack.close()

    def mention_obstacle(self) -> None:
        """Called for each batch, by when the panel is open."""
        if self._obstacle is not None:
            self._rank.outbox.send(PanelNote(read_alone(self._obstacle)))
            self._obstacle = None

    def _serve(self, name: str, data: Any) -> None:
        if not self._own:
            self._stack.enter_context(Loader(self._rank, self._own.__getitem__).running())
        self._own[name] = copies.Original(data, self._namespace, LIBRARY)

    def _reader(self, name: str, root: Any, opener: Opener, ahead: int) -> SharedReader:
        original = copies.Original(root, self._namespace, LIBRARY)
        reader = SharedReader(self._rank, name, original, opener, ahead)
        self._stack.callback(reader.close)
        return reader
