"""Private names of Keras and TensorFlow whose loss would not raise by itself. No Ray.

The rest are called outright, so the tests of models and of training fail when one moves.
"""

import importlib
import inspect
import pkgutil

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from glue_ray_magics.common.private_names import MovedNameError
from glue_ray_magics.keras_state import keras_private
from glue_ray_magics.train.keras import required_names, tf_private
from glue_ray_magics.train.keras.strategy import server

pytestmark = pytest.mark.no_ray


@pytest.fixture(scope="module")
def models():
    made = []
    for keras in (tf_keras, keras3):
        inputs = keras.Input((1,))
        model = keras.Model(inputs, keras.layers.Dense(1)(inputs))
        model.compile("adam", "mse")
        model.fit(np.ones((2, 1)), np.ones(2), validation_split=0.5, verbose=0)
        made.append(model)
    return made


@pytest.mark.parametrize(
    ("library", "owner", "name"),
    [
        (keras3, "keras.src.losses.loss", "scale_loss_for_distribution"),
        (keras3, "keras:layers.BatchNormalization", "_moments"),
        (tf_keras, "tf_keras.src.utils.losses_utils", "apply_valid_mask"),
        (tf, "tensorflow:random.Generator", "_prepare_key_counter"),
    ],
)
def test_a_moved_name_is_an_error_that_names_good_versions(library, owner, name, monkeypatch):
    required_names.check(library)
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    with pytest.raises(MovedNameError, match=rf"{library.__version__} has no \S*{name}, .* Use "):
        required_names.check(library)


def test_so_is_an_attribute_that_a_module_no_longer_sets(monkeypatch):
    monkeypatch.setitem(required_names.KERAS_3_NAMES, "trainers.trainer", "._compile_loss ._gone")
    with pytest.raises(MovedNameError, match=r"has no _gone in keras\.src\.trainers\.trainer"):
        required_names.check(keras3)


def test_the_attributes_that_stay_behind_exist(models):
    objects = [
        *(part for model in models for part in (model, model.optimizer, *model.metrics)),
        tf_keras.Sequential(),
        tf_keras.layers.Normalization(),
    ]
    present = {name for obj in objects for name in vars(obj)}
    listed = {*keras_private._FRESH, *keras_private._CALLS, *keras_private._REBUILT}
    # The last three exist only while a fit runs.
    assert listed - present <= {
        keras_private.STEP_CACHE,
        "_eval_data_handler",
        "_eval_epoch_iterator",
        "_training_state",
    }
    assert "_eval_epoch_iterator" in inspect.getsource(inspect.unwrap(keras3.Model.fit))
    assert "_eval_data_handler" in inspect.getsource(tf_keras.Model)
    assert set(keras_private._GRAPH_2) <= vars(models[0]).keys()
    assert set(keras_private._GRAPH_3) <= vars(models[1]).keys()
    assert vars(models[1])["_tracker"].stored_ids


def test_what_compile_leaves_is_found(models):
    for model in models:
        tf_private.check_compiled(model, "fit")
        assert tf_private.compiled_loss(model) is not None
    assert tf_private.train_counter(models[0]) is not None


def test_a_layer_trains_as_it_was_compiled(models):
    layer = models[0].layers[-1]
    layer.trainable = False
    with tf_private.trainable_as_compiled(models[0]):
        assert layer.trainable_weights
    assert not layer.trainable_weights
    layer.trainable = True


def test_gradients_enter_where_we_wait_for_them():
    for keras in (tf_keras, keras3):
        assert all(hasattr(cls, name) for cls, name in tf_private.gradient_entry_points(keras))
    assert hasattr(keras3.optimizers.Optimizer, tf_private.KERAS_3_ALL_REDUCE)


def test_where_keras_3_scales_losses_and_strategies_merge():
    assert tf_private.keras_3_loss_module(keras3).reduce_values
    assert tf_private.keras_3_loss_module(tf_keras) is None
    assert tf.distribute.MirroredStrategy().extended._use_merge_call()


def test_a_pipeline_sharded_by_hand_is_recognised():
    rows = tf.data.Dataset.range(4)
    assert tf_private.shards_of(rows.shard(2, 0).batch(2)) == [(2, 0)]
    assert not tf_private.shards_of(rows.batch(2))


def test_the_files_that_tell_where_a_rank_waits():
    def file_of(module):
        return importlib.import_module(f"tensorflow.python.{module}").__file__

    assert tf_private.is_in_collective([file_of("ops.gen_collective_ops")])
    in_function = [file_of("eager.polymorphic_function.atomic_function")] * 3
    assert tf_private.is_in_graph([*in_function, file_of("eager.execute")])


def test_nccl_is_chosen_for_gpus():
    assert (server.communication_for(1).name, server.communication_for(0).name) == ("NCCL", "RING")
