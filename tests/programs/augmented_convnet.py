"""A convnet behind augmentation layers tells horizontal bars from vertical ones."""

# random
# %% setup
import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(1)
labels = rng.integers(0, 2, 962)
images = rng.uniform(0, 120, (962, 10, 10, 1)).astype("float32")
for image, label in zip(images, labels):
    line = rng.integers(2, 8)
    (image[line] if label else image[:, line])[:] += 120
mislabelled = rng.random(962) < 0.15
labels = np.where(mislabelled, 1 - labels, labels)

# %% train
keras.utils.set_random_seed(1)
augment = keras.Sequential([layers.RandomFlip("horizontal"), layers.RandomTranslation(0.1, 0.1)])
inputs = keras.Input((10, 10, 1))
hidden = layers.Rescaling(1 / 127.5, offset=-0.5)(augment(inputs))
hidden = layers.Conv2D(6, 3, activation="relu")(hidden)
hidden = layers.Dropout(0.2)(layers.Flatten()(layers.MaxPooling2D()(hidden)))
model = keras.Model(inputs, layers.Dense(2, activation="softmax")(hidden))
model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(images, labels, batch_size=32, epochs=14, validation_split=0.2, verbose=2)
