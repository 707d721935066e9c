"""One encoder shared by anchor, positive and negative, trained by its own train_step."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(4)
centres = rng.normal(size=(5, 10))
same = rng.integers(0, 5, 66)
other = (same + rng.integers(1, 5, 66)) % 5
triplets = tuple(
    (centres[kind] + rng.normal(size=(66, 10))).astype("float32") for kind in (same, same, other)
)


# %% train
class Siamese(keras.Model):
    def __init__(self, encoder, margin=0.5):
        super().__init__()
        self.encoder = encoder
        self.margin = margin
        self.tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.tracker]

    def call(self, inputs):
        anchor, positive, negative = (self.encoder(part) for part in inputs)
        near = tf.reduce_sum(tf.square(anchor - positive), axis=-1)
        far = tf.reduce_sum(tf.square(anchor - negative), axis=-1)
        return tf.nn.relu(near - far + self.margin)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            per_triplet = self(data)
        weights = self.encoder.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(per_triplet, weights), weights))
        self.tracker.update_state(per_triplet)
        return {"loss": self.tracker.result()}

    def test_step(self, data):
        self.tracker.update_state(self(data))
        return {"loss": self.tracker.result()}


keras.utils.set_random_seed(4)
encoder = keras.Sequential(
    [
        keras.Input((10,)),
        layers.Dense(12, activation="tanh"),
        layers.Dense(4),
        layers.UnitNormalization(),
    ]
)
dataset = tf.data.Dataset.zip(tuple(tf.data.Dataset.from_tensor_slices(part) for part in triplets))
model = Siamese(encoder)
model.compile(optimizer=keras.optimizers.SGD(0.01))
history = model.fit(
    dataset.take(49).batch(16), validation_data=dataset.skip(49).batch(16), epochs=3, verbose=0
)
