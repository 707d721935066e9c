"""Mixup of two shuffled streams in tf.data, with seeded stateless draws and label smoothing."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(6)
labels = rng.integers(0, 3, 98)
images = (rng.normal(size=(98, 6, 6, 3)) + np.eye(3)[labels][:, None, None]).astype("float32")
targets = keras.utils.to_categorical(labels, 3).astype("float32")


def mix(step, pair):
    (images_a, targets_a), (images_b, targets_b) = pair
    share = tf.random.stateless_uniform([tf.shape(images_a)[0], 1], seed=tf.stack([step, 6]))
    pixels = share[:, :, None, None]
    return pixels * images_a + (1 - pixels) * images_b, share * targets_a + (1 - share) * targets_b


# %% train
keras.utils.set_random_seed(6)
rows = tf.data.Dataset.from_tensor_slices((images, targets))
streams = tuple(rows.shuffle(98, seed=seed).batch(24) for seed in (1, 2))
mixed = tf.data.Dataset.zip(streams).enumerate().map(mix, num_parallel_calls=tf.data.AUTOTUNE)
model = keras.Sequential(
    [
        keras.Input((6, 6, 3)),
        layers.Conv2D(5, 3, activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(3, activation="softmax"),
    ]
)
model.compile(
    keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True),
    keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
    metrics=["accuracy"],
)
history = model.fit(mixed, validation_data=rows.batch(32), epochs=3, verbose=0)
