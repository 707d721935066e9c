"""Reviews go through an adapted TextVectorization in tf.data; a second model takes raw strings."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(10)
moods = (["dull", "slow", "awful", "flat"], ["great", "warm", "funny", "sharp"])
filler = ["the", "film", "plot", "was", "really", "cast", "and", "quite"]
labels = rng.integers(0, 2, 73)
reviews = [
    " ".join(
        rng.permutation([*rng.choice(filler, rng.integers(1, 5)), *rng.choice(moods[label], 2)])
    ).capitalize()
    + "!"
    for label in labels
]

# %% train
keras.utils.set_random_seed(10)
raw = tf.data.Dataset.from_tensor_slices((reviews, labels)).batch(12)
vectorize = layers.TextVectorization(max_tokens=16, output_sequence_length=6)
vectorize.adapt(raw.map(lambda text, _: text))
model = keras.Sequential(
    [
        keras.Input((6,), dtype="int64"),
        layers.Embedding(16, 6),
        layers.Conv1D(6, 2, activation="relu"),
        layers.GlobalMaxPooling1D(),
        layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(raw.map(lambda text, label: (vectorize(text), label)), epochs=3, verbose=0)

text = keras.Input((1,), dtype="string")
from_text = keras.Model(text, model(vectorize(text)))
extra = {
    "vocabulary": " ".join(vectorize.get_vocabulary()),
    "scores": from_text.predict(
        tf.constant([["Warm and funny."], ["A dull plot"], ["Unseen"]]), verbose=0
    ),
}
