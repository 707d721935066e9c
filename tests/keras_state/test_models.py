"""Models as bytes, under both Keras versions. No Ray."""

import pickle
import subprocess
import sys
import threading

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from glue_ray_magics.keras_state import models
from glue_ray_magics.keras_state.models import dump_model, load_model, optimizer_variables
from glue_ray_magics.link.errors import TransferError

X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


@pytest.fixture(params=[tf_keras, keras3], ids=["keras2", "keras3"])
def keras(request):
    return request.param


def sequential(keras):
    layers = keras.layers
    normalise = layers.Normalization()
    normalise.adapt(X)
    return keras.Sequential(
        [
            keras.Input((4,)),
            normalise,
            layers.Dense(3, kernel_regularizer="l2"),
            layers.BatchNormalization(),
            layers.Lambda(lambda x: x * 2),
            layers.Dense(1),
        ]
    )


def deferred(keras):
    return keras.Sequential(
        [keras.layers.Dense(3, activation=lambda x: x**2), keras.layers.Dense(1)]
    )


def functional(keras):
    shared = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    inputs = keras.Input((4,))
    hidden = shared(shared(inputs)) + inputs * 2
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden[:, :3]))
    if keras is tf_keras:
        model.add_loss(tf.reduce_mean(hidden**2))
    return model


def subclassed(keras):
    class Scale(keras.layers.Layer):
        def build(self, shape):
            self.scale = self.add_weight(name="scale", shape=shape[-1:], initializer="ones")

        def call(self, x):
            return x * self.scale

    class Net(keras.Model):
        def __init__(self, body):
            super().__init__()
            self.body = body
            self.rest = {"layers": [Scale(), keras.layers.Dense(1)]}

        def call(self, x):
            x = self.body(x)
            for layer in self.rest["layers"]:
                x = layer(x)
            return x

    return Net(keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]))


def recurrent(keras):
    inputs = keras.Input((4,))
    steps = keras.layers.Reshape((2, 2))(inputs)
    steps = keras.layers.MultiHeadAttention(1, 2)(steps, steps)
    return keras.Model(inputs, keras.layers.Dense(1)(keras.layers.GRU(2)(steps)))


def half_precision(keras):
    return keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(3, dtype="mixed_bfloat16"), keras.layers.Dense(1)]
    )


def trained(keras, build, optimizer=None):
    model = build(keras)
    model.compile(optimizer or keras.optimizers.AdamW(0.01), "mse", metrics=["mae"])
    model.train_on_batch(X, Y)
    return model


def assert_trains_on_alike(model, copy):
    losses = [m.train_on_batch(X, Y, return_dict=True)["loss"] for m in (model, copy)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    for mine, theirs in zip(model.get_weights(), copy.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-6)
    assert int(optimizer_variables(copy)[0].numpy()) == 2


@pytest.mark.parametrize(
    "build",
    [
        sequential,
        functional,
        subclassed,
        *(pytest.param(b, marks=pytest.mark.full) for b in (deferred, recurrent, half_precision)),
    ],
)
def test_a_copy_goes_on_training_as_the_original_does(keras, build):
    model = trained(keras, build)
    data = dump_model(model)
    assert "objects" in pickle.loads(data)
    copy = load_model(data)
    assert type(copy) is type(model)
    assert not {id(w) for w in model.weights} & {id(w) for w in copy.weights}
    assert_trains_on_alike(model, copy)


def test_a_legacy_optimizer_keeps_its_state():
    model = trained(tf_keras, deferred, tf_keras.optimizers.legacy.Adam(0.01))
    assert_trains_on_alike(model, load_model(dump_model(model)))


@pytest.mark.full
def test_a_copy_can_be_saved_and_what_was_loaded_can_be_copied(keras, tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.train_on_batch(X, Y)
    for name in ["m.keras", "m.h5", "saved_model"] if keras is tf_keras else ["m.keras"]:
        load_model(dump_model(model)).save(tmp_path / name)
        data = dump_model(keras.models.load_model(tmp_path / name))
        assert "objects" in pickle.loads(data)
        np.testing.assert_allclose(load_model(data)(X), model(X))


def test_a_vocabulary_moves(keras):
    words = keras.layers.TextVectorization()
    words.adapt(["red green", "green blue"])
    model = keras.Sequential([keras.Input((), dtype="string"), words])
    text = tf.constant(["blue green pink"])
    np.testing.assert_array_equal(load_model(dump_model(model))(text), model(text))


def test_another_keras_release_reads_the_configuration(keras):
    model = trained(keras, lambda k: k.Sequential([k.Input((4,)), k.layers.Dense(1)]))
    model.reset_metrics()
    saved = pickle.loads(dump_model(model))
    saved["made_by"] = ("Python 3.0", "Keras 0.1")
    assert_trains_on_alike(model, load_model(pickle.dumps(saved)))


def test_what_another_python_cannot_rebuild_is_explained(keras):
    saved = pickle.loads(dump_model(subclassed(keras)))
    saved["made_by"] = ("Python 3.0", "Keras 0.1")
    saved.pop("configuration", None)
    with pytest.raises(TransferError, match=r"Python 3\.0 and Keras 0\.1.*get_weights"):
        load_model(pickle.dumps(saved))


def test_a_model_that_cannot_be_pickled_is_explained():
    model = subclassed(tf_keras)
    model.lock = threading.Lock()
    with pytest.raises(TransferError, match="lock"):
        dump_model(model)


def test_only_models_are_models(keras):
    assert models.is_keras_model(keras.Sequential())
    assert not models.is_keras_model(keras.layers.Dense(1))
    assert not models.is_keras_model(keras.Sequential)


def test_asking_imports_no_tensorflow():
    code = (
        "import sys; from glue_ray_magics.keras_state.models import is_keras_model;"
        "assert not is_keras_model(1); assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
