"""Token and position embeddings and one transformer block, on batches bucketed by length."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(8)
documents = [rng.integers(1, 16, rng.integers(3, 11)).astype("int32") for _ in range(61)]


def examples():
    for document in documents:
        yield document, [float(document.mean() > 8)]


class Positions(layers.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.tokens = layers.Embedding(16, width)
        self.places = layers.Embedding(10, width)

    def call(self, ids):
        return self.tokens(ids) + self.places(tf.range(tf.shape(ids)[1]))


class Block(layers.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(2, width // 2, use_bias=False)
        self.widen = layers.Dense(2 * width, activation="gelu")
        self.narrow = layers.Dense(width)
        self.first_norm = layers.LayerNormalization()
        self.second_norm = layers.LayerNormalization()

    def call(self, hidden):
        hidden = self.first_norm(hidden + self.attention(hidden, hidden))
        return self.second_norm(hidden + self.narrow(self.widen(hidden)))


# %% train
keras.utils.set_random_seed(8)
signature = (tf.TensorSpec((None,), tf.int32), tf.TensorSpec((1,), tf.float32))
dataset = tf.data.Dataset.from_generator(examples, output_signature=signature)
dataset = dataset.bucket_by_sequence_length(lambda ids, _: tf.shape(ids)[0], [7], [12, 8])
inputs = keras.Input((None,), dtype="int32")
pooled = layers.GlobalAveragePooling1D()(Block(8)(Positions(8)(inputs)))
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(pooled))
model.compile(
    keras.optimizers.AdamW(3e-3, weight_decay=0.05), "binary_crossentropy", metrics=["accuracy"]
)
history = model.fit(dataset, epochs=3, verbose=0)
