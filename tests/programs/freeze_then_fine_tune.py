"""Transfer learning: train a head on a frozen base, then unfreeze all but its normalization."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(2)
images = rng.normal(size=(82, 8, 8, 3)).astype("float32")
labels = (images[..., 0].mean(axis=(1, 2)) > 0).astype("float32")[:, None]

keras.utils.set_random_seed(2)
base = keras.Sequential(
    [
        keras.Input((8, 8, 3)),
        layers.Conv2D(6, 3, use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.SeparableConv2D(8, 3, activation="relu"),
    ]
)

# %% train
keras.utils.set_random_seed(2)
batches = tf.data.Dataset.from_tensor_slices((images, labels)).batch(16).cache().prefetch(2)
base.trainable = False
inputs = keras.Input((8, 8, 3))
features = layers.GlobalAveragePooling2D()(base(inputs, training=False))
model = keras.Model(inputs, layers.Dense(1)(features))
loss = keras.losses.BinaryCrossentropy(from_logits=True)
model.compile(
    keras.optimizers.Adam(1e-2), loss, metrics=[keras.metrics.BinaryAccuracy(threshold=0.0)]
)
frozen = model.fit(batches, epochs=2, verbose=0)

base.trainable = True
for layer in base.layers:
    if isinstance(layer, layers.BatchNormalization):
        layer.trainable = False
model.compile(keras.optimizers.RMSprop(1e-3), loss)
history = model.fit(batches, initial_epoch=2, epochs=4, verbose=0)

# %% after
extra = {
    "frozen_loss": frozen.history["loss"],
    "epochs": history.epoch,
    "trainable": len(model.trainable_weights),
    "features": base.predict(images[:1], verbose=0),
}
