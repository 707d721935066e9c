"""One small cell for each kind of training that dividing a batch could change.

Each has `x` (64 rows of 4) and `y`. They shuffle nothing, and end on a batch of one row.
"""

FIT = "history = model.fit(x, y, batch_size=21, epochs=2, shuffle=False, verbose=0{})\n"
DENSE = (
    "model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), {}"
    "keras.layers.Dense(1)])\n"
)


def dense(compiled='"sgd", "mse"', middle="", more=""):
    return DENSE.format(middle) + f"model.compile({compiled})\n" + FIT.format(more)


def own_step(loss):
    return f"""
class Own(keras.Sequential):
    def train_step(self, data):
        rows, labels = data
        with tf.GradientTape() as tape:
            guess = self(rows, training=True)[:, 0]
            loss = {loss}
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 5.0)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
        return {{"error": loss}}
{dense().replace("keras.Sequential", "Own")}"""


DIVIDED = {
    "a step with its own mean": own_step("tf.reduce_mean((guess - labels) ** 2)"),
    "a step with a loss object": own_step("keras.losses.Huber()(labels[:, None], guess[:, None])"),
    "a step with compute_loss": own_step("self.compute_loss(y=labels, y_pred=guess)"),
    "a summed loss": dense('"adam", keras.losses.MeanSquaredError(reduction="sum")'),
    "a loss that mixes rows": dense(
        '"sgd", lambda y, guess: tf.reduce_logsumexp(guess * tf.reshape(y, (1, -1)) / 9)'
    ),
    "a masked loss": """
tokens = (abs(x) * 2).astype(int) * (np.arange(4) <= np.arange(64)[:, None] // 6 % 4)
layers = [keras.layers.Embedding(9, 3, mask_zero=True), keras.layers.Dense(9, "softmax")]
model = keras.Sequential([keras.Input((4,)), *layers])
model.compile("sgd", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
history = model.fit(tokens, tokens[::-1], batch_size=21, epochs=2, shuffle=False, verbose=0)
""",
    "embeddings of positions and of a constant": """
class Places(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.place, self.kind = keras.layers.Embedding(8, 3), keras.layers.Embedding(2, 3)
    def call(self, rows):
        places = self.place(tf.range(8) // 2)[None] * rows[:, None]
        return tf.reduce_mean(places, 1) * self.kind(tf.zeros_like(rows[:, 0], "int32"))
"""
    + dense('keras.optimizers.Adam(0.1), "mse"', "Places(), ").replace("=21", "=16"),
    "a metric that keeps a maximum": """
class Worst(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_weight(name="worst", initializer="zeros")
    def update_state(self, y, guess, sample_weight=None):
        error = tf.reduce_max(abs(tf.reshape(y, (-1, 1)) - guess))
        self.worst.assign(tf.maximum(self.worst, error))
    def result(self):
        return self.worst + 0
"""
    + dense('"sgd", "mse", metrics=[Worst(), "mae"]'),
    "two outputs": """
given = keras.Input((4,))
model = keras.Model(given, [keras.layers.Dense(1, name=name)(given) for name in "za"])
del given
model.compile("sgd", ["mse", "mae"], loss_weights=[1, 3], metrics=[["mae"], ["mse"]])
history = model.fit(x, [y, -y], batch_size=21, shuffle=False, verbose=0)
extra = {"scores": model.evaluate(x, [y, -y], batch_size=25, verbose=0)}
""",
    "dropout and noise": dense(
        middle="keras.layers.Dropout(0.5), keras.layers.GaussianNoise(0.3), "
    ),
    "noise in equal parts": dense(
        middle="keras.layers.Lambda(lambda rows: rows * tf.random.uniform(tf.shape(rows))), "
    ).replace("=21", "=20"),
    "batch normalisation": dense(middle="keras.layers.BatchNormalization(momentum=0.5), "),
    "normalised images": dense(
        middle="keras.layers.Reshape((3, 1, 1)), keras.layers.BatchNormalization(), "
        "keras.layers.Flatten(), keras.layers.LayerNormalization(), "
    ),
    "a pipeline of unknown length": dense('keras.optimizers.AdamW(0.1), "mse"').replace(
        "x, y, batch_size=21",
        "tf.data.Dataset.from_tensor_slices((x, y)).filter(lambda _, y: y > 0).batch(8)",
    ),
    "a loss scale in half precision": dense(
        'keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(1e-4)), "mse"',
        'keras.layers.Dense(3, dtype="mixed_float16"), ',
    ).replace("=21", "=8"),
    "a Sequence with state": """
class Turning(keras.utils.Sequence):
    ends = 0
    def __len__(self):
        return 3
    def __getitem__(self, n):
        return x[n::3], y[n::3]
    def on_epoch_end(self):
        self.ends += 1
data = Turning()
"""
    + dense().replace("x, y, batch_size=21", "data")
    + 'extra = {"ends": data.ends}',
    "callbacks with effects": """
import pathlib
pathlib.Path("log.txt").write_text("")
seen = []
class Meddle(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        with open("log.txt", "a") as log:
            log.write(f"{epoch} ")
        seen.append(logs["loss"])
        self.model.set_weights([w + np.random.normal(size=w.shape) for w in model.get_weights()])
        self.model.optimizer.learning_rate.assign(0.003)
"""
    + dense(more=", callbacks=[Meddle()]")
    + 'extra = {"seen": seen, "log": pathlib.Path("log.txt").read_text()}',
    "folds with clear_session": "for fold in range(2):\n    keras.backend.clear_session()\n    "
    + dense().replace("\n", "\n    "),
    "BackupAndRestore": """
class Fail(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        if epoch == 1:
            raise ArithmeticError
"""
    + DENSE.format("")
    + 'model.compile("adam", "mse")\ntry:\n    '
    + FIT.format(', callbacks=[keras.callbacks.BackupAndRestore("backup"), Fail()]')
    + "except ArithmeticError:\n    "
    + FIT.format(', callbacks=[keras.callbacks.BackupAndRestore("backup")]')
    + 'extra = {"epochs": history.epoch}',
}

# These cannot be divided. Each comes with words of its notice.
ALONE = {
    "a step that centres its batch": (
        own_step("tf.reduce_mean((guess - tf.reduce_mean(guess) - labels) ** 2)"),
        "something in its train_step mixes rows",
    ),
    "a layer that reads its neighbour": (
        dense(middle="keras.layers.Lambda(lambda rows: rows + tf.roll(rows, 1, 0)), "),
        "its own layers (lambda) mixes rows",
    ),
    "a step that needs the batch's size, in a model that is not built": (
        own_step("tf.reduce_sum((guess - labels) ** 2) / rows.shape[0]")
        .replace("keras.Input((4,)), ", "")
        .replace("=21", "=16"),
        "it fails on part of a batch",
    ),
    "a step that does without the batch's size where it is not known": (
        own_step("tf.reduce_mean((guess - labels) ** 2) / (rows.shape[0] or 1)").replace(
            "=21", "=16"
        ),
        "reads the batch's size as x.shape[0]",
    ),
    "a stateful RNN": (
        """
memory = keras.layers.SimpleRNN(1, stateful=True, name="memory")
model = keras.Sequential([keras.Input((4, 1), batch_size=16), memory])
model.compile("sgd", "mse")
history = model.fit(x[..., None], y, batch_size=16, shuffle=False, verbose=0)
""",
        "the stateful layer memory needs every row",
    ),
}

LOOP = (
    DENSE.format("")
    + """
optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
batches = [(x[n : n + 21], y[n : n + 21]) for n in range(0, 64, 21)]
for rows, labels in {}:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(rows)[:, 0] - tf.cast(labels, "float32")) ** 2)
    weights = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
"""
)
SHARDED_LOOP = LOOP.format('shard((x, y), batch_size=21) if "shard" in globals() else batches')
