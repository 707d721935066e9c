"""One fit with all the state that a recovery must keep, on each kind of input."""

import os
import textwrap

from tests.train.on_ray.comparing import NOT_NOTICES, START, assert_close, results

INPUTS = {
    "arrays": "data = dict(x=x, y=y, batch_size=8, validation_split=0.25)",
    "pipeline": """
        rows = tf.data.Dataset.from_tensor_slices((x, y))
        data = dict(x=rows.shuffle(64, seed=3).batch(8), validation_data=rows.batch(32))
    """,
    "unknown_length": """
        rows = tf.data.Dataset.from_tensor_slices((x, y)).filter(lambda a, b: True)
        data = dict(x=rows.shuffle(64, seed=3).batch(8), validation_data=rows.batch(32))
    """,
    "repeated": """
        rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(64, seed=3).repeat().batch(8)
        data = dict(x=rows, steps_per_epoch=6, validation_data=(x, y))
    """,
    "generator": """
        def batches():
            order = np.random.default_rng(5)
            while True:
                chosen = order.integers(64, size=8)
                yield x[chosen], y[chosen]
        data = dict(x=batches(), steps_per_epoch=6, validation_data=(x, y))
    """,
    "sequence": """
        class Batches(keras.utils.Sequence):
            def __init__(self):
                super().__init__()
                self.order, self.random = np.arange(64), np.random.default_rng(5)
            def __len__(self):
                return 8
            def __getitem__(self, n):
                chosen = self.order[8 * n : 8 * n + 8]
                return x[chosen], y[chosen]
            def on_epoch_end(self):
                self.random.shuffle(self.order)
        data = dict(x=Batches(), shuffle=False, validation_data=(x, y))
    """,
    "shard": "data = dict(x=shard((x, y), batch_size=8), validation_data=(x, y))",
}
FIT = """
{input}
L = keras.layers
model = keras.Sequential([L.Dense(8, "tanh"), L.BatchNormalization(), L.Dropout(0.2), L.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
extra, model.epochs_seen = {{"losses": []}}, 0
class Notes(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        extra["losses"].append(logs["loss"])
        self.model.epochs_seen += 1
class Trouble(keras.callbacks.Callback):
    def {hook}(self, number, logs):
        {trouble}
callbacks = [
    Notes(),
    Trouble(),
    keras.callbacks.ReduceLROnPlateau("loss", 0.7, patience=2, min_delta=100),
    keras.callbacks.EarlyStopping(patience=100, restore_best_weights=True),
    keras.callbacks.CSVLogger("log.csv"),
]
history = model.fit(**data, epochs={epochs}, callbacks=callbacks, verbose={verbose})
extra["epochs"] = model.epochs_seen
"""
# `armed` is a file, so that the fault happens once, whichever worker gets there.
ONCE = (
    "if int(self.model.optimizer.iterations) >= {step} and os.path.exists('armed'): "
    "os.remove('armed'); {fault}"
)


def cell(kind="arrays", trouble="pass", hook="on_train_batch_end", epochs=5, verbose=0):
    source = textwrap.dedent(INPUTS[kind]).strip()
    return FIT.format(input=source, trouble=trouble, hook=hook, epochs=epochs, verbose=verbose)


def arm():
    open("armed", "w").close()


def notices(outcome):
    lines = [line for line in outcome.err.splitlines() if not NOT_NOTICES.search(line)]
    return [line for line in lines if "stays on the workers" not in line]


def undisturbed(shell, source, options=None):
    """What one process gives. `shard` exists only on workers, so with `options` those run it."""
    shell.run(START)
    shell.run(source if options is None else f"%%distributed {options}\n{source}")
    wanted = results(shell)
    os.remove("log.csv")
    shell.run(f"{START}; del model")
    return wanted


def assert_as_undisturbed(shell, wanted):
    assert_close(results(shell), wanted)
    with open("log.csv") as log:
        epochs = [line.split(",")[0] for line in log][1:]
    assert epochs == [str(epoch) for epoch in range(len(wanted["history"]["loss"]))]
