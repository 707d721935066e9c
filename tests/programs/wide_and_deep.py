"""A linear part on crossed features beside a deep part on embeddings, with weighted rows."""

# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(15)
features = {
    "job": rng.integers(0, 5, (121, 1)),
    "city": rng.integers(0, 4, (121, 1)),
    "numbers": rng.normal(size=(121, 3)).astype("float32"),
}
features["cross"] = features["job"] * 4 + features["city"]
bought = ((features["cross"] % 3 == 0) | (features["numbers"][:, :1] > 1)).astype("float32")
survey_weights = rng.gamma(2.0, 0.5, 121).astype("float32")

# %% train
keras.utils.set_random_seed(15)
inputs = {name: keras.Input((1,), name=name, dtype="int64") for name in ("city", "cross", "job")}
inputs["numbers"] = keras.Input((3,), name="numbers")
crossed = layers.CategoryEncoding(20, output_mode="multi_hot")(inputs["cross"])
wide = layers.Dense(1, kernel_regularizer=keras.regularizers.L1L2(1e-3, 1e-3))(crossed)
embedded = [layers.Flatten()(layers.Embedding(5, 3)(inputs[name])) for name in ("job", "city")]
deep = layers.Dense(8, activation="relu")(layers.concatenate([*embedded, inputs["numbers"]]))
model = keras.Model(inputs, layers.Activation("sigmoid")(wide + layers.Dense(1)(deep)))
model.compile(
    keras.optimizers.Adagrad(0.2),
    "binary_crossentropy",
    metrics=["accuracy"],
    weighted_metrics=[keras.metrics.AUC(name="auc")],
)
history = model.fit(
    features,
    bought,
    sample_weight=survey_weights,
    batch_size=19,
    epochs=3,
    validation_split=0.2,
    verbose=0,
)
