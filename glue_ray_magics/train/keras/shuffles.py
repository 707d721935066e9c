"""How far each seeded `Dataset.shuffle` that has travelled is in its sequence of orders.

Every pass over a pipeline, such as `adapt` or a look at one batch, moves its shuffle on to the
next order. TensorFlow keeps that position in a seed generator, which a pipeline's graph only
names. It can be read and set in just one way: as the saved state of an iterator that shares it.
"""

from __future__ import annotations

import contextlib
import re
import sys
import uuid
import weakref
from typing import Any

from glue_ray_magics.common.private_names import TENSORFLOW
from glue_ray_magics.train.core.settings import Entries, Setting

# A new iterator's state has the generator's position under the first key, and 0 under the second.
_POSITION_KEYS = re.compile(rb"(epoch_num_random_samples)(@@[^@]*?)(num_random_samples)")
_STATE_START = b"\n\x14tensorflow::Iterator"
_MOST_PASSES = 20_000  # to search through

_by_token: weakref.WeakValueDictionary[str, Shuffle] = weakref.WeakValueDictionary()
_by_generator: weakref.WeakValueDictionary[str, Shuffle] = weakref.WeakValueDictionary()


class Shuffle:
    """One seed generator. Its copies in other processes have the same token."""

    def __init__(self, token: str, seeds: list[int], handle: Any = None) -> None:
        """Without the `handle` of a pipeline's generator, this makes one and keeps it alive."""
        tf = sys.modules["tensorflow"]
        self._token, self._seeds = token, seeds
        self._device = _device()
        self._owners: list[weakref.ref[Any]] = []
        spec = tf.TensorSpec((), tf.int64)
        self._types = {"output_types": [spec.dtype], "output_shapes": [spec.shape]}
        with tf.device("/CPU:0"):
            variant = tf.raw_ops.ShuffleDatasetV3(
                input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.range(1)),
                buffer_size=1,
                seed=seeds[0],
                seed2=seeds[1],
                seed_generator=tf.raw_ops.DummySeedGenerator() if handle is None else handle,
                **self._types,
            )
            # Optimisations would rename what a saved state holds, and differ between processes.
            options = tf.data.Options()
            options.autotune.enabled = False
            options.experimental_optimization.apply_default_optimizations = False
            self._probe = tf.data.experimental.from_variant(variant, spec).with_options(options)
        graph = tf.compat.v1.GraphDef.FromString(
            tf.raw_ops.DatasetToGraphV2(input_dataset=variant).numpy()
        )
        ((_, constant),) = _generators_in(graph)
        self.handle = constant.attr["value"].tensor
        self._iterator = self._begin_pass()
        self._take_back_pass()
        _by_token[token] = _by_generator[_name_in(constant)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._token, self._seeds)

    def note_pipeline(self, dataset: Any) -> None:
        self._owners = [each for each in self._owners if each() is not None]
        self._owners.append(weakref.ref(dataset))

    def owner(self) -> Any:
        """What keeps the generator alive here, unless this object does."""
        return next((found for each in self._owners if (found := each()) is not None), None)

    def position(self) -> bytes | None:
        """None for a generator from before a strategy started, which no longer works."""
        return _state_of(self._iterator) if self._device == _device() else None

    def move_to(self, position: bytes) -> None:
        tf = sys.modules["tensorflow"]
        with tf.device("/CPU:0"):
            state = tf.io.parse_tensor(position, tf.variant)
            tf.raw_ops.DeserializeIterator(resource_handle=self._iterator, serialized=state)

    def _begin_pass(self) -> Any:
        tf = sys.modules["tensorflow"]
        with tf.device("/CPU:0"):
            iterator = tf.raw_ops.AnonymousIteratorV3(**self._types)
            variant = tf.data.experimental.to_variant(self._probe)
            tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)
        return iterator

    def _take_back_pass(self) -> None:
        """Making our iterator has used up an order. Go to the start, and on to just before it."""
        reached = _state_of(self._iterator)
        self.move_to(_POSITION_KEYS.sub(rb"\3\2\1", reached))
        for _ in range(_MOST_PASSES):
            before = _state_of(self._iterator)
            if _state_of(self._begin_pass()) == reached:
                self.move_to(before)
                return
        self.move_to(reached)


def _generators_in(graph: Any) -> list[tuple[list[int], Any]]:
    """For each shuffle that has a new order for each pass: its seeds, and its generator's node."""
    tf, nodes = sys.modules["tensorflow"], {node.name: node for node in graph.node}
    return [
        (
            [int(tf.make_ndarray(nodes[name].attr["value"].tensor)) for name in node.input[2:4]],
            nodes[node.input[4]],
        )
        for node in graph.node
        if node.op == "ShuffleDatasetV3" and node.attr["reshuffle_each_iteration"].b
    ]


def cut_out(graph: Any, dataset: Any) -> dict[str, Shuffle]:
    """The seeded shuffles of this pipeline's graph, by the node that stands for each."""
    tf, found = sys.modules["tensorflow"], {}
    for seeds, constant in _generators_in(graph):
        tensor = constant.attr["value"].tensor
        if any(seeds):
            shuffle = _by_generator.get(_name_in(constant))
            if shuffle is None or shuffle.position() is None:
                handle = tf.io.parse_tensor(tensor.SerializeToString(), tf.resource)
                shuffle = Shuffle(uuid.uuid4().hex, seeds, handle)
            shuffle.note_pipeline(dataset)
            found[constant.name] = shuffle
        # Each process numbers its generators from zero, and would find its own under this name.
        tensor.resource_handle_val[0].name = "none"
    return found


def write_in_fixed_seeds(graph: Any) -> None:
    """For each shuffle that keeps one order, and has drawn its own seeds for that.

    Each copy would draw others, and the `take` and the `skip` of one shuffle would share rows.
    """
    tf, nodes = sys.modules["tensorflow"], {node.name: node for node in graph.node}
    for node in graph.node:
        if node.op == "ShuffleDatasetV3" and not node.attr["reshuffle_each_iteration"].b:
            *seeds, handle = (nodes[name].attr["value"].tensor for name in node.input[2:5])
            if not any(map(tf.make_ndarray, seeds)):
                for tensor, seed in zip(seeds, _fixed_seeds(handle)):
                    tensor.CopyFrom(tf.make_tensor_proto(seed, tf.int64))
            handle.resource_handle_val[0].name = "none"


def _fixed_seeds(handle: Any) -> list[int]:
    """They too show only in the saved state of an iterator that shares the generator."""
    tf = sys.modules["tensorflow"]
    types = {"output_types": [tf.int64], "output_shapes": [[]]}
    with tf.device("/CPU:0"):
        probe = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.range(1)),
            buffer_size=1,
            seed=0,
            seed2=0,
            seed_generator=tf.io.parse_tensor(handle.SerializeToString(), tf.resource),
            reshuffle_each_iteration=False,
            **types,
        )
        iterator = tf.raw_ops.AnonymousIteratorV3(**types)
        tf.raw_ops.MakeIterator(dataset=probe, iterator=iterator)
        for part in tf.unstack(tf.raw_ops.SerializeIterator(resource_handle=iterator)):
            proto = tf.make_tensor_proto(0).FromString(tf.io.serialize_tensor(part).numpy())
            content, saved = proto.tensor_content, proto.variant_val.add()
            saved.ParseFromString(content[content.index(_STATE_START) :])
            keys = [key.rpartition(b":")[2] for key in saved.metadata.split(b"@@")[1:]]
            if b"seed2" in keys:
                values = _saved_values(saved.tensors, keys)
                return [int(values[keys.index(key)]) for key in (b"seed", b"seed2")]
    raise TENSORFLOW.moved("seed2 in a shuffle's saved state")


def _saved_values(tensors: Any, keys: list[bytes]) -> list[Any]:
    tf = sys.modules["tensorflow"]
    if len(tensors) == len(keys):
        return list(map(tf.make_ndarray, tensors))
    # Later releases compress them into one, and have changed the type of one of them.
    packed = tf.io.parse_tensor(tensors[0].SerializeToString(), tf.variant)
    for flag in (tf.int64, tf.string):
        types = [flag if key == b"end_of_input_sequence" else tf.int64 for key in keys]
        with contextlib.suppress(tf.errors.OpError):
            shapes = [tf.TensorShape(())] * len(keys)
            return list(
                tf.raw_ops.UncompressElement(
                    compressed=packed, output_types=types, output_shapes=shapes
                )
            )
    raise TENSORFLOW.moved("known form of a shuffle's saved state")


def setting() -> Setting:
    def read() -> Entries:
        return {token: at for token, each in list(_by_token.items()) if (at := each.position())}

    def write(positions: Entries) -> None:
        for token, position in positions.items():
            if (shuffle := _by_token.get(token)) and shuffle.position():
                shuffle.move_to(position)

    return Setting("the order of shuffled pipelines", "tensorflow", read, write, in_lockstep=True)


def _arrive(token: str, seeds: list[int]) -> Shuffle:
    import tensorflow  # noqa: F401  (this may be the first that a worker needs of it)

    shuffle = _by_token.get(token)
    return shuffle if shuffle and shuffle.position() else Shuffle(token, seeds)


def _device() -> str:
    return str(sys.modules["tensorflow"].config.list_logical_devices("CPU")[0].name)


def _name_in(constant: Any) -> str:
    return str(constant.attr["value"].tensor.resource_handle_val[0].name)


def _state_of(iterator: Any) -> bytes:
    tf = sys.modules["tensorflow"]
    with tf.device("/CPU:0"):
        state = tf.raw_ops.SerializeIterator(resource_handle=iterator)
        return bytes(tf.io.serialize_tensor(state).numpy())
