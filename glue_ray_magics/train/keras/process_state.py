"""What TensorFlow and both Keras versions keep for the whole process, or for the cells' thread.

Few of these can be read through a public name. The private ones that this needs are all here.
"""

from __future__ import annotations

import collections
import functools
import importlib
import random
import sys
from collections.abc import Callable
from typing import Any

from glue_ray_magics.keras_state.pickling import local_value
from glue_ray_magics.train.core.settings import Entries, Setting

KERAS_PACKAGES = ("keras", "tf_keras")
_CONFIG = ("floatx", "epsilon", "image_data_format")
# Plain values among Keras 3's global attributes.
_ATTRIBUTES_3 = (
    "global_random_seed",
    "traceback_filtering",
    "interactive_logging",
    "safe_mode_saving",
    "flash_attention",
)

# For each entry of a setting, how to read it and how to write it.
_Table = dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]


def settings() -> list[Setting]:
    keras = [
        _setting(f"the settings of {package}", package, functools.partial(_keras_table, package))
        for package in KERAS_PACKAGES
    ]
    return [_setting("TensorFlow's settings", "tensorflow", _tensorflow_table), *keras]


def _setting(name: str, module: str, table: Callable[[], _Table]) -> Setting:
    def read() -> Entries:
        return {key: get() for key, (get, _) in table().items()}

    def write(entries: Entries) -> None:
        # Making a seed generator takes a name, which must not count.
        names = {key: get() for key, (get, _) in table().items() if key == "names"}
        entries = {**names, **entries}
        for key, (_, put) in table().items():
            if key in entries:
                put(entries[key])

    return Setting(name, module, read, write, in_lockstep=True)


def keras_module(package: str, name: str) -> Any:
    """One of a Keras's own modules. Up to 2.12 they were not under `src`."""
    source = ".src" if f"{package}.src" in sys.modules else ""
    return importlib.import_module(f"{package}{source}.{name}")


def is_keras_3(package: str) -> bool:
    return not sys.modules[package].__version__.startswith("2.")


def custom_object_tables(package: str) -> tuple[dict[str, Any], dict[Any, str]]:
    """The registered objects by the name that they are loaded by, and the reverse for saving."""
    module = keras_module(package, "saving.object_registration")
    prefix = "" if is_keras_3(package) else "_"
    return module.get_custom_objects(), getattr(module, f"{prefix}GLOBAL_CUSTOM_NAMES")


@functools.cache
def _tensorflow_table() -> _Table:
    import tensorflow as tf

    config = importlib.import_module("tensorflow.python.framework.config")
    seed = _GlobalSeed()
    return {
        "seed": (seed.read, seed.write),
        "generator": (_read_generator, _write_generator),
        "determinism": (
            config.is_op_determinism_enabled,
            lambda on: config.enable_op_determinism() if on else config.disable_op_determinism(),
        ),
        "eager": (tf.config.functions_run_eagerly, tf.config.run_functions_eagerly),
        "tensor_float_32": (
            config.tensor_float_32_execution_enabled,
            config.enable_tensor_float_32_execution,
        ),
    }


class _GlobalSeed:
    """`tf.random.set_seed`'s number, and the stream of operations' seeds that it starts.

    Seeding also restarts operations that have seeds of their own, and empties TensorFlow's caches.
    So the times are counted, and another process seeds only when this one has.
    """

    def __init__(self) -> None:
        self._context = importlib.import_module("tensorflow.python.eager.context").context
        self._stream: random.Random | None = None
        self._times = 0

    def read(self) -> Any:
        context = self._context()
        if context._seed is None:
            return None
        if context._rng is not self._stream:
            self._stream, self._times = context._rng, self._times + 1
        return int(context._seed), self._times, context._rng.getstate()

    def write(self, value: Any) -> None:
        seed, times, state = value or (None, self._times, None)
        context = self._context()
        if (seed, times) != (context._seed, self._times):
            sys.modules["tensorflow"].random.set_seed(seed)
        if state is not None:
            context._rng.setstate(state)
            self._stream, self._times = context._rng, times


def _numbers(variable: Any) -> list[int] | None:
    """None for a variable from before a strategy started, which no longer works."""
    try:
        return list(local_value(variable).tolist())
    except sys.modules["tensorflow"].errors.OpError:
        return None


def _random_ops() -> Any:
    return importlib.import_module("tensorflow.python.ops.stateful_random_ops")


def _read_generator() -> Any:
    generator = _random_ops().global_generator
    state = None if generator is None else _numbers(generator.state)
    return state and (int(getattr(generator.algorithm, "value", generator.algorithm)), state)


def _write_generator(value: Any) -> None:
    ops, now = _random_ops(), _read_generator()
    if value and now and value[0] == now[0]:
        ops.global_generator.reset(value[1])  # in place, for the functions that have captured it
    else:
        ops.global_generator = value and ops.Generator.from_state(value[1], value[0])


@functools.cache
def _keras_table(package: str) -> _Table:
    config = keras_module(package, "backend.config" if is_keras_3(package) else "backend_config")
    table: _Table = {key: (getattr(config, key), getattr(config, f"set_{key}")) for key in _CONFIG}
    return {**table, **(_keras_3_table() if is_keras_3(package) else _keras_2_table(package))}


def _keras_3_table() -> _Table:
    keras, state = sys.modules["keras"], keras_module("keras", "backend.common.global_state")
    get, put = state.get_global_attribute, state.set_global_attribute

    def write_policy(name: str | None) -> None:
        put("dtype_policy", name and keras.mixed_precision.Policy(name))

    def read_generator() -> Any:
        generator = get("global_seed_generator")
        if generator is None:
            return None
        if keras.backend.backend() == "tensorflow":
            return _numbers(generator.state.value)
        return generator.state.numpy().tolist()

    def write_generator(numbers: list[int] | None) -> None:
        if numbers is None or read_generator() is None:
            put("global_seed_generator", numbers and keras.random.SeedGenerator(0))
        if numbers is not None:
            get("global_seed_generator").state.assign(numbers)

    return {
        **{
            key: (functools.partial(get, key), functools.partial(put, key)) for key in _ATTRIBUTES_3
        },
        "policy": (lambda: getattr(get("dtype_policy"), "name", None), write_policy),
        "generator": (read_generator, write_generator),
        "names": (
            lambda: dict(get("object_name_uids") or {}),
            lambda counts: put("object_name_uids", collections.defaultdict(int, counts)),
        ),
    }


def _keras_2_table(package: str) -> _Table:
    backend = keras_module(package, "backend")
    policy = keras_module(package, "mixed_precision.policy")

    def read_generator() -> Any:
        generator = getattr(backend._SEED_GENERATOR, "generator", None)
        return generator and generator.getstate()

    def write_generator(state: Any) -> None:
        backend._SEED_GENERATOR.generator = state and random.Random()
        if state:
            backend._SEED_GENERATOR.generator.setstate(state)

    def write_names(names: tuple[dict[Any, int], list[str]]) -> None:
        stores = backend.get_default_graph_uid_map(), backend.OBSERVED_NAMES
        for store, content in zip(stores, names):
            store.clear()
            store.update(content)

    return {
        "policy": (lambda: getattr(policy._global_policy, "name", None), policy.set_global_policy),
        "generator": (read_generator, write_generator),
        "uses_generators": (
            backend.is_tf_random_generator_enabled,
            functools.partial(setattr, backend, "_USE_GENERATOR_FOR_RNG"),
        ),
        "names": (
            lambda: (dict(backend.get_default_graph_uid_map()), sorted(backend.OBSERVED_NAMES)),
            write_names,
        ),
    }
