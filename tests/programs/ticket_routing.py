"""Two inputs and two named outputs, each with its loss, weight and metric; saved and reloaded."""

# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(26)
tickets = {
    "tags": rng.integers(0, 2, (81, 6)).astype("float32"),
    "title": rng.integers(0, 30, (81, 5)),
}
answers = {
    "priority": tickets["tags"][:, :3].mean(axis=1, keepdims=True),
    "team": tickets["tags"][:, 3:].argmax(axis=1),
}

# %% train
keras.utils.set_random_seed(26)
tags, title = keras.Input((6,), name="tags"), keras.Input((5,), name="title", dtype="int32")
words = layers.GlobalAveragePooling1D()(layers.Embedding(30, 4)(title))
hidden = layers.Dense(10, activation="relu")(layers.concatenate([tags, words]))
outputs = {
    "priority": layers.Dense(1, activation="sigmoid", name="priority")(hidden),
    "team": layers.Dense(3, activation="softmax", name="team")(hidden),
}
model = keras.Model({"tags": tags, "title": title}, outputs)
model.compile(
    keras.optimizers.Adam(0.01, clipvalue=0.05),
    loss={"priority": "mse", "team": "sparse_categorical_crossentropy"},
    loss_weights={"priority": 2.0, "team": 0.5},
    metrics={"priority": ["mae"], "team": ["accuracy"]},
)
decay = keras.callbacks.LearningRateScheduler(lambda epoch: 0.02 * 0.7**epoch)
history = model.fit(tickets, answers, batch_size=20, epochs=3, callbacks=[decay], verbose=0)
model.save("router.keras")

# %% after
extra = keras.models.load_model("router.keras").predict(tickets, verbose=0)
