"""A tag for each word of padded sentences, by a masking embedding and a bidirectional LSTM."""

# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(7)
sentences = [rng.integers(1, 20, rng.integers(1, 9)) for _ in range(50)]
words = keras.utils.pad_sequences(sentences, padding="post")
tags = words % 3

# %% train
keras.utils.set_random_seed(7)
model = keras.Sequential(
    [
        keras.Input((None,), dtype="int32"),
        layers.Embedding(20, 6, mask_zero=True),
        layers.Bidirectional(layers.LSTM(5, return_sequences=True)),
        layers.Dense(3, activation="softmax"),
    ]
)
model.compile(
    keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", weighted_metrics=["accuracy"]
)
history = model.fit(words, tags, batch_size=16, epochs=3, shuffle=False, verbose=0)
