"""Keras models as bytes, for `%push` and `%pull`.

The bytes hold the model twice over, around one copy of its weights: as pickled objects, which is
exact but needs the same Python and Keras at both ends, and as Keras's own configuration, which
other versions read too.
"""

from __future__ import annotations

import importlib
import io
import pickle
import sys
import warnings
from typing import Any

from glue_ray_magics.common.cloud_pickle import cloudpickle
from glue_ray_magics.common.moved import pickle_by_stored_path
from glue_ray_magics.common.registry import Registry
from glue_ray_magics.keras_state import keras_private
from glue_ray_magics.keras_state.pickling import KerasPickler, local_value, unpickling
from glue_ray_magics.link.errors import TransferError

FORMAT = 1


def is_keras_model(value: object) -> bool:
    return "Model" in keras_private.ancestry(value)


def import_keras(major: int) -> Any:
    """The package that holds Keras 2 or Keras 3 here."""
    for name in ("tf_keras", "keras") if major == 2 else ("keras",):
        try:
            keras = importlib.import_module(name)
        except ImportError:
            continue
        if keras.__version__.startswith(f"{major}."):
            return keras
    package = "tf-keras" if major == 2 else "'keras>=3'"
    raise TransferError(
        f"This model was made with Keras {major}, which is not installed here. "
        f"Install it with: pip install tensorflow {package}"
    )


def optimizer_variables(model: Any) -> list[Any]:
    """The optimizer's state, step count first; empty for a model that is not compiled."""
    variables = getattr(getattr(model, "optimizer", None), "variables", [])
    return list(variables if isinstance(variables, list) else variables())


def build_optimizer(model: Any) -> None:
    """Give the optimizer the variables that it would otherwise make at its first step."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if keras_private.keras_version_of(type(model)) == 3:
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
    elif hasattr(optimizer, "build"):
        optimizer.build(model.trainable_variables)
    else:
        keras_private.build_legacy_optimizer(optimizer, model.trainable_variables)


def dump_model(model: Any) -> bytes:
    major = keras_private.keras_version_of(type(model)) or 2
    arrays: dict[int, Any] = {}

    def read(variable: Any) -> tuple[str, tuple[int, ...], Any]:
        variable = variable.value if major == 3 and hasattr(variable, "path") else variable
        if id(variable) not in arrays:
            arrays[id(variable)] = _plain(local_value(variable))
        return arrays[id(variable)]  # type: ignore[no-any-return]

    forms: dict[str, Any] = {}
    failure = None
    try:
        file = io.BytesIO()
        pickler = KerasPickler(file, Registry())
        pickler.dump(model)
        values = {token: read(variable) for token, variable in pickler.variables.items()}
        forms["objects"] = file.getvalue(), values
    except Exception as error:
        failure = error
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            description = _describe(model, import_keras(major))
        forms["configuration"] = {
            **description,
            "weights": [read(variable) for variable in model.weights],
            "optimizer_state": [read(variable) for variable in optimizer_variables(model)],
        }
    except Exception:
        # Many subclassed models have no configuration; the pickled objects serve them.
        if failure is not None:
            raise TransferError(
                f"The model {model.name} holds something that cannot be pickled ({failure}). "
                "Remove that attribute, or move model.get_weights() instead."
            ) from failure
    return pickle.dumps({"format": FORMAT, "keras": major, "made_by": _versions(major), **forms}, 4)


def load_model(data: bytes) -> Any:
    saved = pickle.loads(data)
    here = _versions(saved["keras"])
    forms = [form for form in ("objects", "configuration") if form in saved]
    if here != saved["made_by"]:
        forms.reverse()
        if here[0] != saved["made_by"][0] and "objects" in forms:
            forms.remove("objects")  # Another Python's bytecode can crash this one.
    reason = "" if forms else "it has no get_config()"
    for form in forms:
        try:
            if form == "configuration":
                return _from_configuration(saved[form], import_keras(saved["keras"]))
            payload, values = saved[form]
            arrays = {token: _array(value) for token, value in values.items()}
            with unpickling(arrays, Registry(), in_place=False):
                return pickle.loads(payload)
        except Exception as error:
            reason = (
                reason
                or f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
            )
    raise TransferError(
        f"A model made with {' and '.join(saved['made_by'])} could not be rebuilt with "
        f"{' and '.join(here)} ({reason}). Build the model on this side, and move "
        "model.get_weights() instead."
    )


def _versions(major: int) -> tuple[str, str]:
    release = ".".join(import_keras(major).__version__.split(".")[:2])
    return f"Python {sys.version_info.major}.{sys.version_info.minor}", f"Keras {release}"


def _plain(value: Any) -> tuple[str, tuple[int, ...], Any]:
    """An array as built-in types, since NumPy 1 cannot read NumPy 2's pickles."""
    numpy = importlib.import_module("numpy")
    array = numpy.asarray(value, dtype=object if isinstance(value, bytes) else None)
    return (
        array.dtype.name,
        array.shape,
        array.tolist() if array.dtype == object else array.tobytes(),
    )


def _array(plain: tuple[str, tuple[int, ...], Any]) -> Any:
    numpy = importlib.import_module("numpy")
    dtype, shape, content = plain
    if dtype == "object":
        return numpy.array(content, dtype=object)
    return numpy.frombuffer(content, dtype).reshape(shape)


def _describe(model: Any, keras: Any) -> dict[str, Any]:
    own_classes = {
        type(layer).__name__: type(layer)
        for layer in keras_private.layers_within(model)
        if not type(layer).__module__.startswith(keras.__name__ + ".")
    }
    # Keras 2 answers for a subclass with an empty configuration, which would rebuild it wrongly.
    if type(model).__name__ in own_classes and not keras_private.has_config(model):
        raise NotImplementedError("get_config")
    description = {
        "json": model.to_json(),
        "python": sys.version_info[:2],
        "classes": cloudpickle.dumps(own_classes) if own_classes else None,
        "compile": None,
    }
    if getattr(model, "optimizer", None) is not None:
        description["compile"] = keras_private.compile_config_as_json(model)
    return description


def _from_configuration(saved: dict[str, Any], keras: Any) -> Any:
    classes = {}
    if saved["classes"] is not None:
        if saved["python"] != sys.version_info[:2]:
            raise TransferError("its own classes cannot move between Python versions")
        classes = pickle.loads(saved["classes"])
    with keras.utils.custom_object_scope(classes):
        model = keras.models.model_from_json(saved["json"])
        model.set_weights([_array(value) for value in saved["weights"]])
        if saved["compile"] is not None:
            keras_private.compile_from_json(model, saved["compile"])
    if len(saved["optimizer_state"]) > len(optimizer_variables(model)):
        build_optimizer(model)
    for variable, value in zip(optimizer_variables(model), saved["optimizer_state"]):
        variable.assign(_array(value))
    return model


pickle_by_stored_path(__name__)
