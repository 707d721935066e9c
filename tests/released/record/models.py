"""What `%pull` sends for a trainer's model, and for a model with a vocabulary."""

import os
import types

import keras as keras3
import tensorflow as tf
import tf_keras
from cloudpickle import cloudpickle

from tests.released import examples
from tests.released.record.values import write_json, write_transfer


def _leave_out_paths():
    """Keras 3's objects hold functions, which cloudpickle writes with the paths of their files."""
    arguments_of = cloudpickle.Pickler._function_getnewargs

    def without_paths(pickler, function):
        code, scope, *rest = arguments_of(pickler, function)
        for name in ("__file__", "__path__"):
            scope.pop(name, None)
        return code, scope, *rest

    cloudpickle.Pickler._function_getnewargs = without_paths
    cloudpickle.Pickler._dispatch_table[types.CodeType] = lambda code: cloudpickle._code_reduce(
        code.replace(co_filename=os.path.basename(code.co_filename))
    )


def _lookup_model(keras):
    """Its vocabulary and its table are pickled in ways that plain layers are not."""
    given = keras.Input((1,), dtype="string")
    model = keras.Model(given, keras.layers.StringLookup(vocabulary=["fig", "pear"])(given))
    model.counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    model.counts.insert(["fig"], tf.constant([7], tf.int64))
    return model


def record(folder):
    _leave_out_paths()
    for name, keras in (("keras2", tf_keras), ("keras3", keras3)):
        estimator = examples.estimator_for(keras)
        estimator.restore(examples.RECORDED / name / "trainer.npz")
        models = {"model": estimator.get_model(), "lookup": _lookup_model(keras)}
        write_transfer(folder / name, models)
        write_json(folder / f"{name}.versions.json", examples.versions_of(keras))
