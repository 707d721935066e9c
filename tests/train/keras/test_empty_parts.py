"""cuDNN's operation is traced, which needs no GPU, and what would reach it is computed."""

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras.src.backend.tensorflow import rnn
from tf_keras.src.layers.rnn import gru, lstm

from glue_ray_magics.train.keras import empty_parts

pytestmark = pytest.mark.no_ray


def caller(keras, kind, run, *options):
    layer = getattr(keras.layers, kind)(3)
    layer.build((None, 5, 2))
    weights = layer.get_weights()

    def call(rows):
        states = [tf.zeros((tf.shape(rows)[0], 3))] * (1 + (kind == "LSTM"))
        return run(rows, *states, *map(tf.constant, weights), None, False, False, *options)[1]

    return call


def through_keras_3(kind):
    return caller(keras3, kind, getattr(rnn, f"_cudnn_{kind.lower()}"), True)


def through_keras_2(kind):
    return caller(tf_keras, kind, lstm.gpu_lstm if kind == "LSTM" else gru.gpu_gru, None, True)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("through", [through_keras_2, through_keras_3])
def test_cudnn_is_given_a_row_for_an_empty_part_and_nothing_more_for_others(
    monkeypatch, through, kind
):
    for module in (tf.raw_ops, tf.compat.v2.raw_ops):
        monkeypatch.setattr(module, "CudnnRNNV3", module.CudnnRNNV3)
    empty_parts.install()
    spec = tf.TensorSpec((None, 5, 2))
    traced = tf.compat.v1.wrap_function(through(kind), [spec])
    (cudnn,) = (each for each in traced.graph.get_operations() if each.type.startswith("Cudnn"))
    axis, rows = int(cudnn.get_attr("time_major")), traced.inputs[0]
    before = traced.prune(rows, [cudnn.inputs[0], cudnn.inputs[1], cudnn.inputs[4]])
    after = traced.prune([rows, cudnn.outputs[0]], traced.outputs[0])
    for count, wanted in [(0, 1), (4, 4)]:
        inputs, state, lengths = before(tf.ones((count, 5, 2)))
        assert (inputs.shape[axis], state.shape[axis], len(lengths)) == (wanted,) * 3
        assert np.min(lengths) > 0
        output = after(tf.ones((count, 5, 2)), tf.ones((*inputs.shape[:2], 3)))
        assert output.shape == (count, 5, 3)
