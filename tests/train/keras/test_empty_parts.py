"""cuDNN's operation is traced, which needs no GPU, and what would reach it is computed."""

import keras as keras3
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from glue_ray_magics.train.keras import empty_parts

pytestmark = pytest.mark.no_ray


def through_keras_3(kind, rows):
    from keras.src.backend.tensorflow import rnn

    layer = getattr(keras3.layers, kind)(3)
    layer.build((None, 5, 2))
    states = [tf.zeros((tf.shape(rows)[0], 3))] * (1 + (kind == "LSTM"))
    weights = [tf.convert_to_tensor(weight) for weight in layer.cell.weights]
    options = {"mask": None, "time_major": False, "go_backwards": False, "return_sequences": True}
    return getattr(rnn, f"_cudnn_{kind.lower()}")(rows, *states, *weights, **options)[1]


def through_keras_2(kind, rows):
    from tf_keras.src.layers.rnn import gru, lstm

    layer = getattr(tf_keras.layers, kind)(3)
    layer.build((None, 5, 2))
    states = [tf.zeros((tf.shape(rows)[0], 3))] * (1 + (kind == "LSTM"))
    weights = [tf.convert_to_tensor(weight) for weight in layer.cell.weights]
    run = lstm.gpu_lstm if kind == "LSTM" else gru.gpu_gru
    return run(rows, *states, *weights, None, False, False, None, True)[1]


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("through", [through_keras_2, through_keras_3])
def test_cudnn_is_given_a_row_for_an_empty_part_and_nothing_more_for_others(
    monkeypatch, through, kind
):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", tf.raw_ops.CudnnRNNV3)
    empty_parts.install()
    with tf.Graph().as_default() as graph:
        rows = tf.compat.v1.placeholder(tf.float32, (None, 5, 2))
        output = through(kind, rows)
    (cudnn,) = (each for each in graph.get_operations() if each.type.startswith("Cudnn"))
    axis = int(cudnn.get_attr("time_major"))
    reaching = [cudnn.inputs[0], cudnn.inputs[1], cudnn.inputs[4]]
    with tf.compat.v1.Session(graph=graph) as session:
        for count, wanted in [(0, 1), (4, 4)]:
            given = {rows: np.ones((count, 5, 2))}
            inputs, state, lengths = session.run(reaching, given)
            assert (inputs.shape[axis], state.shape[axis], len(lengths)) == (wanted,) * 3
            assert lengths.min() > 0
            given[cudnn.outputs[0]] = np.ones((*inputs.shape[:2], 3))
            assert session.run(output, given).shape == (count, 5, 3)
