"""Training that goes beyond a plain `fit`."""

import numpy as np
import pytest

pytestmark = pytest.mark.full


def assert_ranks_agree(shell, model="model"):
    first, second = shell.on_ranks(f"[v.numpy() for v in {model}.trainable_weights]")
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))
    np.testing.assert_array_equal(shell[model].trainable_weights[0].numpy(), first[0])


def test_a_loop_of_ones_own_goes_on_in_a_later_cell(either_keras):
    shell = either_keras
    shell.run("""
        %%distributed --no-scope
        with strategy.scope():
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
            optimizer = keras.optimizers.SGD(0.2, momentum=0.1)
        @tf.function
        def step(features, labels):
            def on_replica():
                with tf.GradientTape() as tape:
                    errors = (model(features)[:, 0] - tf.cast(labels, tf.float32)) ** 2
                    loss = tf.nn.compute_average_loss(errors, global_batch_size=16)
                gradients = tape.gradient(loss, model.trainable_weights)
                optimizer.apply_gradients(zip(gradients, model.trainable_weights))
            strategy.run(on_replica)
    """)
    loop = "%%distributed --no-scope\nfor batch in shard((x, y), batch_size=16):\n    step(*batch)"
    for _ in range(2):
        shell.run(loop)
    shell.run("model.set_weights([w * 0 for w in model.get_weights()])")
    for _ in range(3):
        shell.run(loop)
    assert int(shell["optimizer"].iterations.numpy()) == 20
    np.testing.assert_allclose(shell["model"].get_weights()[0][:, 0], [1, -2, 3, 0.5], atol=0.1)
    assert_ranks_agree(shell)


def test_a_custom_step_with_two_optimizers_and_plain_logs(either_keras):
    shell = either_keras
    shell.run("""
        class Pair(keras.Model):
            def __init__(self):
                super().__init__()
                self.parts = [keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
                              for _ in range(2)]
                self.tracker = keras.metrics.Mean(name="error")
            def compile(self, first, second):
                super().compile()
                self.first, self.second = first, second
            def train_step(self, x):
                for part, optimizer in zip(self.parts, (self.first, self.second)):
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_mean(part(x) ** 2)
                    weights = part.trainable_weights
                    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
                self.tracker.update_state(loss)
                return {"error": self.tracker.result(), "mean": tf.reduce_mean(x)}
        model = Pair()
        model.compile(keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.1))
    """)
    shell.run("%%distributed\nlogs = model.fit(x, batch_size=16, epochs=3, shuffle=False).history")
    assert shell["logs"]["error"][-1] < shell["logs"]["error"][0]
    assert shell["logs"]["mean"][0] == pytest.approx(shell["x"][48:].mean(), abs=1e-5)
    assert int(shell["model"].second.iterations.numpy()) == 12
    assert_ranks_agree(shell)


@pytest.mark.parametrize(
    "arguments",
    [
        "'adam', run_eagerly=True",
        "keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam())",
        "keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 9), use_ema=True)",
    ],
)
@pytest.mark.soak
def test_other_ways_to_compile(either_keras, arguments):
    shell = either_keras
    shell.run(f"""
        def build():
            keras.utils.set_random_seed(1)
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
            model.compile({arguments}, loss="mse")
            return model
        alone, model = build(), build()
        alone.fit(x, y, 21, shuffle=False, verbose=0)
    """)
    shell.run("%%distributed\nmodel.fit(x, y, 21, shuffle=False)")
    found, wanted = (shell[name].get_weights()[0] for name in ("model", "alone"))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert_ranks_agree(shell)


def test_a_sequence_of_varying_lengths_with_a_changing_rate(either_keras):
    shell = either_keras
    shell.run("""
        class Lengths(keras.utils.Sequence):
            def __len__(self):
                return 3
            def __getitem__(self, index):
                return np.ones((3, index + 2, 1)), np.ones(3)
    """)
    shell.run("""
        %%distributed
        layers = keras.layers
        model = keras.Sequential([keras.Input((None, 1)), layers.Conv1D(2, 2),
                                  layers.GlobalMaxPooling1D(), layers.Dense(1)])
        model.compile("sgd", "mse")
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
        model.fit(Lengths(), epochs=2, callbacks=[halve])
    """)
    assert float(shell["model"].optimizer.learning_rate) == pytest.approx(0.0025)
    assert int(shell["model"].optimizer.iterations.numpy()) == 6
    assert_ranks_agree(shell)


def test_ragged_and_sparse_rows(shell):
    shell.run("""
        %%distributed
        inputs = [keras.Input((None,), ragged=True), keras.Input((3,), sparse=True)]
        pooled = tf.reduce_sum(inputs[0], axis=1)[:, None]
        model = keras.Model(inputs, pooled + keras.layers.Dense(1)(inputs[1]))
        model.compile("sgd", "mse")
        rows = (tf.ragged.constant([[1.0], [2, 3], [4]]), tf.sparse.eye(3))
        model.fit(tf.data.Dataset.from_tensor_slices((rows, [1.0, 2, 3])).batch(2))
        predictions = model.predict(rows, batch_size=2)
    """)
    np.testing.assert_allclose(shell["predictions"], shell["model"](shell["rows"]), atol=1e-6)
    assert_ranks_agree(shell)


@pytest.mark.soak
def test_a_frozen_base_is_fine_tuned_in_a_later_cell(either_keras):
    shell = either_keras
    shell.run("""
        %%distributed
        base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        base.trainable = False
        inputs = keras.Input((4,))
        model = keras.Model(inputs, keras.layers.Dense(1)(base(inputs)))
        model.compile("adam", "mse")
        start = base.get_weights()[0]
        model.fit(x, y)
    """)
    np.testing.assert_array_equal(shell["base"].get_weights()[0], shell["start"])
    shell.run("base.trainable = True; model.compile('adam', 'mse')")
    shell.run("%%distributed\nmodel.fit(x, y)")
    assert not np.array_equal(shell["base"].get_weights()[0], shell["start"])
    assert shell["model"].layers[1] is shell["base"]
