"""A U-Net finds squares, with a Dice loss summed over the whole batch. The last batch is 1 row."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(3)
masks = np.zeros((33, 12, 12, 1), "float32")
for mask in masks:
    top, left, side = rng.integers(0, 7), rng.integers(0, 7), rng.integers(2, 6)
    mask[top : top + side, left : left + side] = 1
images = (masks + rng.normal(0, 0.4, masks.shape)).astype("float32")


def dice(truth, predicted):
    overlap = tf.reduce_sum(truth * predicted)
    return (2 * overlap + 1) / (tf.reduce_sum(truth) + tf.reduce_sum(predicted) + 1)


def dice_loss(truth, predicted):
    return 1 - dice(truth, predicted)


# %% train
keras.utils.set_random_seed(3)
inputs = keras.Input((12, 12, 1))
skip = layers.Conv2D(4, 3, padding="same", activation="relu")(inputs)
down = layers.Conv2D(8, 3, padding="same", use_bias=False)(layers.MaxPooling2D()(skip))
down = layers.Activation("relu")(layers.BatchNormalization()(down))
up = layers.Conv2DTranspose(4, 2, strides=2, activation="relu")(down)
outputs = layers.Conv2D(1, 1, activation="sigmoid")(layers.concatenate([up, skip]))
model = keras.Model(inputs, outputs)
model.compile(
    keras.optimizers.Adam(5e-3), dice_loss, metrics=[dice, keras.metrics.BinaryIoU(name="iou")]
)
history = model.fit(images, masks, batch_size=8, epochs=3, shuffle=False, verbose=0)
extra = {"areas": model.predict(images[:3], verbose=0).sum(axis=(1, 2, 3))}
