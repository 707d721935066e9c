"""A student learns from a trained teacher's softened answers, through compute_loss."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(5)
x = rng.normal(size=(130, 8)).astype("float32")
y = (x @ rng.normal(size=(8, 4))).argmax(axis=1)


class Distiller(keras.Model):
    def __init__(self, student, teacher, temperature, alpha):
        super().__init__()
        self.student, self.teacher = student, teacher
        self.temperature, self.alpha = temperature, alpha
        self.hard = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.soft = keras.losses.KLDivergence()
        self.tracker = keras.metrics.Mean(name="soft_loss")

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        targets = tf.nn.softmax(self.teacher(x, training=False) / self.temperature)
        soft = self.soft(targets, tf.nn.softmax(y_pred / self.temperature)) * self.temperature**2
        self.tracker.update_state(soft)
        return self.alpha * self.hard(y, y_pred) + (1 - self.alpha) * soft


def classifier(width):
    return keras.Sequential(
        [keras.Input((8,)), layers.Dense(width, activation="relu"), layers.Dense(4)]
    )


# %% train
keras.utils.set_random_seed(5)
teacher = classifier(32)
teacher.compile(
    keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
)
teacher.fit(x, y, epochs=3, verbose=0)
teacher.trainable = False

model = Distiller(classifier(6), teacher, temperature=3.0, alpha=0.25)
model.compile(keras.optimizers.Adam(0.01), metrics=[keras.metrics.SparseCategoricalAccuracy()])
history = model.fit(x, y, epochs=3, verbose=0)
