"""Two workers give the results of one process, whatever the input."""

import os

import numpy as np
import pytest

from glue_ray_magics.train.errors import DataError

BUILD = """
def build(optimizer="adam", loss="mse", metrics=("mae",)):
    keras.utils.set_random_seed(1)
    dense = keras.layers.Dense
    hidden = dense(8, "relu", kernel_regularizer="l2")
    model = keras.Sequential([keras.Input((4,)), hidden, dense(1)])
    model.compile(optimizer, loss, metrics=list(metrics))
    return model
"""
# A model whose step records the ids in its first column, on whichever rank runs it.
SPY = """
seen = []
def record(batch):
    seen.extend(batch[:, 0].astype(int).tolist())
    return np.float32(0)
class Spy(keras.Sequential):
    def train_step(self, data):
        tf.numpy_function(record, [data[0]], tf.float32)
        return super().train_step(data)
spy = Spy([keras.Input((1,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
spy.compile(keras.optimizers.SGD(1e-4), "mse")
# It reads `rank`, so it runs on each.
mark = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: (rank, seen.append(None)))
"""


def assert_same_training(shell, call, options=""):
    shell.run(BUILD)
    shell.run(f"alone, model = build({options}), build({options})")
    shell.run(f"expected = alone.fit({call}, shuffle=False, verbose=0).history")
    shell.run(f"%%distributed\nhistory = model.fit({call}, shuffle=False)")
    for weights in [shell["model"].get_weights(), *shell.on_ranks("model.get_weights()")]:
        for found, wanted in zip(weights, shell["alone"].get_weights(), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert shell["history"].history.keys() == shell["expected"].keys()
    for name, values in shell["expected"].items():
        assert shell["history"].history[name] == pytest.approx(values, abs=1e-4)


def epochs_seen(shell, fit):
    shell.run(f"%%distributed\n{SPY}\nhistory = {fit}")
    assert np.isfinite(shell["history"].history["loss"]).all()
    assert all(np.isfinite(weights).all() for weights in shell["spy"].get_weights())
    epochs = {}
    for seen in shell.on_ranks("seen"):
        assert seen[-1] is None
        epoch = 0
        for row in seen:
            if row is None:
                epoch += 1
            else:
                epochs.setdefault(epoch, []).append(row)
    return list(epochs.values())


def test_weights_and_history_match_one_process(either_keras):
    assert_same_training(either_keras, "x, y, batch_size=16, epochs=3, validation_split=0.25")
    first, second = either_keras.on_ranks("model.get_weights()")
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def test_so_do_they_through_sockets_as_between_machines(either_keras):
    either_keras.run("%%distributed\nos.environ['GLUE_RAY_SHARED_MEMORY'] = '0'")
    try:
        assert_same_training(either_keras, "x, y, batch_size=21, epochs=2")
    finally:
        either_keras.run("%%distributed\ndel os.environ['GLUE_RAY_SHARED_MEMORY']")


def test_a_model_without_an_input_shape_is_built_by_fit(either_keras):
    either_keras.run("""
        %%distributed
        model = keras.Sequential([keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["mae"])
        losses = model.fit(x, y, batch_size=16, epochs=2).history["loss"]
    """)
    assert either_keras["losses"][1] < either_keras["losses"][0]
    first, second = either_keras.on_ranks("model.get_weights()")
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))
    assert either_keras["model"].predict(either_keras["x"], verbose=0).shape == (64, 1)


def test_all_ranks_end_with_the_whole_batchs_moving_statistics(either_keras):
    either_keras.run("""
        %%distributed
        normalise = keras.layers.BatchNormalization(momentum=0.5)
        model = keras.Sequential([keras.Input((4,)), normalise, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(x, y, batch_size=64, shuffle=False)
    """)
    first, second = either_keras.on_ranks("model.get_weights()")
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))
    moving_mean = either_keras["normalise"].get_weights()[2]
    np.testing.assert_allclose(moving_mean, 0.5 * either_keras["x"].mean(axis=0), atol=1e-6)


def test_so_do_odd_batches_a_last_one_of_one_row_and_clipping(either_keras):
    optimizer = "keras.optimizers.SGD(0.05, momentum=0.9, clipnorm=1)"
    call = "x, y, batch_size=21, epochs=2, sample_weight=abs(x[:, 0])"
    assert_same_training(either_keras, call, optimizer)


# Adam would hide gradients that are all too large by one factor.
@pytest.mark.parametrize(
    "options",
    [
        "'sgd', lambda y, guess: tf.reduce_mean((tf.reshape(y, (-1, 1)) - guess) ** 2)",
        "'sgd', metrics=[keras.losses.MeanAbsoluteError()]",
        "keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=8.0)",
    ],
    ids=["a loss of one number", "a loss as a metric", "a loss scale"],
)
def test_so_do_losses_that_keras_scales_in_other_ways(either_keras, options):
    assert_same_training(either_keras, "x, y, batch_size=16, epochs=2", options)


def test_so_do_accumulated_gradients(shell):
    shell.run("import keras")
    optimizer = "keras.optimizers.SGD(gradient_accumulation_steps=3)"
    assert_same_training(shell, "x, y, batch_size=21, epochs=2", optimizer)


def test_a_model_with_no_loss_to_compile_weighs_uneven_shares(either_keras):
    either_keras.run("""
        class Penalty(keras.layers.Layer):
            def call(self, rows):
                self.add_loss(tf.reduce_mean(rows**2))
                return rows
        def build():
            keras.utils.set_random_seed(1)
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), Penalty()])
            model.compile("sgd")
            return model
        alone, model = build(), build()
        alone.fit(x, batch_size=3, shuffle=False, verbose=0)
    """)
    either_keras.run("%%distributed\nmodel.fit(x, batch_size=3, shuffle=False)")
    kernel, wanted = (either_keras[name].get_weights()[0] for name in ("model", "alone"))
    np.testing.assert_allclose(kernel, wanted, atol=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(
    "call",
    [
        "x, (y > 0) * 1.0, class_weight={0: 1, 1: 3}, epochs=2",
        "pd.DataFrame(x), pd.Series(y), validation_data=(x, y), validation_freq=2, epochs=2",
        "tf.data.Dataset.from_tensor_slices((x, y)).batch(10).repeat(), steps_per_epoch=4,epochs=3",
        "((x[i:i + 8], y[i:i + 8]) for i in range(0, 64, 8))",
    ],
)
def test_and_other_kinds_of_call(shell, call):
    assert_same_training(shell, call)


def test_evaluate_and_predict_match_one_process(either_keras):
    shell = either_keras
    shell.run(BUILD + "model = build()")
    x, y, model = shell["x"], shell["y"], shell["model"]
    scores, predictions = model.evaluate(x, y, 21, verbose=0), model.predict(x, verbose=0)
    for found in shell.on_ranks("(model.evaluate(x, y, 21), model.predict(x, 21))"):
        assert found[0] == pytest.approx(scores, abs=1e-4)
        np.testing.assert_allclose(found[1], predictions, atol=1e-5)


def test_shuffled_rows_are_each_seen_once_per_epoch(either_keras):
    # With a seed, Keras 3 takes the same order in every epoch.
    either_keras.run("ids = np.arange(1001.0)[:, None]; tf.random.set_seed(None)")
    epochs = epochs_seen(either_keras, "spy.fit(ids, ids, 50, epochs=2, callbacks=[mark])")
    assert [sorted(rows) for rows in epochs] == [list(range(1001))] * 2
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(
    "data",
    [
        "shard(ray.data.from_pandas([table[:7], table[7:]]), label='y', batch_size=10)",
        "pipeline.shuffle(50).batch(10)",
        "shard((ids[:101 * rank], ids[:101 * rank]), batch_size=10)",
        *(
            pytest.param(data, marks=pytest.mark.full)
            for data in [
                "shard(table, features=['id'], label='y', batch_size=10)",
                "shard(tf.data.Dataset.from_tensor_slices(dict(table)), label='y', batch_size=10)",
                "shard(np.split(ids, [90])[rank], label=np.split(ids, [90])[rank], batch_size=10)",
                "pipeline.skip(90 * rank).take(90).shard(1, 0).batch(10)",
                "strategy.distribute_datasets_from_function("
                "lambda _: pipeline.skip(90 * rank).take(90).batch(5))",
            ]
        ),
    ],
)
def test_every_input_gives_each_row_once(shell, data):
    shell.run("""
        ids = np.arange(101.0)[:, None]
        table = pd.DataFrame({"id": ids[:, 0], "y": 1.0})
        pipeline = tf.data.Dataset.from_tensor_slices((ids, ids))
    """)
    epochs = epochs_seen(shell, f"spy.fit({data}, epochs=2, callbacks=[mark])")
    assert [sorted(rows) for rows in epochs] == [list(range(101))] * 2


@pytest.mark.soak
def test_parquet_larger_than_the_object_store_is_streamed(shell):
    shell.run("""
        import pyarrow as pa, pyarrow.parquet as pq
        os.mkdir("rows")
        wide = pa.FixedSizeListArray.from_arrays(np.ones(2000 * 1000, "float32"), 1000)
        for part in range(75):
            pq.write_table(pa.table({"v": wide, "y": np.ones(2000)}), f"rows/{part}.parquet")
    """)
    shell.run("""
        %%distributed
        data = shard(os.path.abspath("rows"), label="y", batch_size=4000, shuffle=True)
        import psutil
        rows, megabytes = 0, []
        for features, labels in data:
            rows += len(features)
            memory = psutil.Process().memory_info()
            megabytes.append((memory.rss - getattr(memory, "shared", 0)) // 2**20)
    """)
    assert shell.on_ranks("rows") == [75_000, 75_000]  # 600 MB, through stores of 200 MB
    for used in shell.on_ranks("megabytes"):
        # Holding on to the second half of the rows would take 300 MB more.
        assert max(used) - max(used[: len(used) // 2]) < 200, used


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("x, y[:5]", "equally many rows"),
        ("x[:0], y[:0]", "no rows"),
        ("x, y, batch_size=0", "at least 1"),
        ("shard(pd.DataFrame({'a': [1]}), label='b')", "no column 'b'. Its columns are 'a'"),
        ("tf.data.Dataset.from_tensor_slices((x, y))", ".batch("),
        ("tf.data.Dataset.from_tensor_slices((x, y)).batch(4).repeat()", "steps_per_epoch"),
    ],
)
def test_bad_data_is_explained(shell, call, complaint):
    error = shell.attempt(f"%%distributed\n{BUILD}\nbuild().fit({call})").error
    assert isinstance(error, DataError)
    assert complaint in str(error)


def test_early_stopping_and_a_stop_on_one_rank_stop_all(either_keras):
    shell = either_keras
    shell.run(BUILD)
    shell.run("""
        %%distributed
        model = build()
        stop = keras.callbacks.EarlyStopping(min_delta=1e9, patience=2, restore_best_weights=True)
        early = model.fit(x, y, 16, epochs=9, validation_data=(x, y), callbacks=[stop]).history
        best = model.evaluate(x, y, 16)[0]
        class Stop(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                self.model.stop_training = rank == 1 and batch == 1
        model.fit(x, y, 16, epochs=9, callbacks=[Stop()])
    """)
    assert len(shell["early"]["val_loss"]) == 3
    assert shell["best"] == pytest.approx(shell["early"]["val_loss"][0], abs=1e-5)
    assert shell.on_ranks("int(model.optimizer.iterations.numpy())") == [14, 14]


def test_files_land_once_on_the_sessions_disk(either_keras, tmp_path_factory):
    shell = either_keras
    shell.run(BUILD + f"elsewhere = {str(tmp_path_factory.mktemp('disks'))!r}")
    # With a working directory each, a relative path names a different file on every side.
    shell.run("""
        %%distributed
        os.mkdir(f"{elsewhere}/{rank}")
        os.chdir(f"{elsewhere}/{rank}")
        from glue_ray_magics.common import surroundings
        surroundings.here()._entered = os.getcwd()  # as if it had started there
        model = build()
        model.fit(x, y, epochs=2, callbacks=[
            keras.callbacks.ModelCheckpoint("best/{epoch}.weights.h5", save_weights_only=True),
            keras.callbacks.TensorBoard("logs"),
            keras.callbacks.CSVLogger("log.csv"),
        ])
        if rank == 0:
            model.save("chief.keras")
        model.save("model.keras")
        again = keras.models.load_model("model.keras")
        again.load_weights("best/2.weights.h5")
        loss = again.evaluate(x, y)[0]
    """)
    assert sorted(os.listdir()) == ["best", "chief.keras", "log.csv", "logs", "model.keras"]
    assert sorted(os.listdir("best")) == ["1.weights.h5", "2.weights.h5"]
    assert len(shell.run("pd.read_csv('log.csv')").value) == 2
    loss = shell.run("keras.models.load_model('model.keras').evaluate(x, y, verbose=0)[0]").value
    assert loss == pytest.approx(shell["loss"], abs=1e-4)
    (events,) = os.listdir("logs/train")
    read = shell["tf"].compat.v1.train.summary_iterator(f"logs/train/{events}")
    assert [e.step for e in read for v in e.summary.value if v.tag == "epoch_loss"] == [0, 1]


@pytest.mark.full
def test_tensorflows_own_formats_are_saved_and_loaded(shell):
    shell.run(BUILD)
    shell.run("""
        %%distributed
        model = build()
        checkpoints = keras.callbacks.ModelCheckpoint("w/{epoch}", save_weights_only=True)
        model.fit(x, y, callbacks=[checkpoints])
        model.save("saved/")
        build().load_weights("w/1").expect_partial()
        again = keras.models.load_model("saved")
        again.fit(x, y)
    """)
    shell.run(
        "fresh = build(); fresh.load_weights(tf.train.latest_checkpoint('w')).expect_partial()"
    )
    np.testing.assert_array_equal(shell["fresh"].get_weights()[0], shell["model"].get_weights()[0])
    assert shell["again"].history.history["loss"] < shell["model"].history.history["loss"]


@pytest.mark.soak
def test_text_embeddings_dropout_and_several_inputs_and_outputs(either_keras):
    shell = either_keras
    shell.run("""
        words = np.array(["red green", "blue", "green blue red"] * 7, dtype=object)
        vectorise = keras.layers.TextVectorization(output_sequence_length=3)
        vectorise.adapt(words)
    """)
    shell.run("""
        %%distributed
        layers = keras.layers
        text, numbers = keras.Input((), dtype="string", name="text"), keras.Input((4,), name="n")
        hidden = layers.GRU(3)(layers.Embedding(9, 2)(vectorise(text)))
        hidden = layers.Dropout(0.1)(layers.Concatenate()([hidden, numbers]))
        outputs = [layers.Dense(1, name="a")(hidden), layers.Dense(1, "sigmoid", name="b")(hidden)]
        model = keras.Model({"text": text, "n": numbers}, outputs)
        model.compile("adam", ["mse", "binary_crossentropy"], metrics={"b": [keras.metrics.AUC()]})
        given, wanted = {"text": words, "n": x[:21]}, [y[:21], y[:21] > 0]
        history = model.fit(given, wanted, batch_size=10, epochs=2)
        predictions = model.predict(given)
        model.train_on_batch(given, wanted)
    """)
    assert [part.shape for part in shell["predictions"]] == [(21, 1), (21, 1)]
    assert all(np.isfinite(values).all() for values in shell["history"].history.values())
    first, second = shell.on_ranks("[v.numpy() for v in model.trainable_weights]")
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))
