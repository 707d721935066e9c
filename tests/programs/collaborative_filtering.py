"""Ratings from a subclassed model of user and film embeddings, whose gradients are sparse."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(16)
pairs = np.stack([rng.integers(0, 25, 162), rng.integers(0, 30, 162)], axis=1)
tastes, traits = rng.normal(size=(25, 2)), rng.normal(size=(30, 2))
ratings = 3 + (tastes[pairs[:, 0]] * traits[pairs[:, 1]]).sum(axis=1, keepdims=True)
ratings = ratings.clip(1, 5).astype("float32")


# %% train
class Recommender(keras.Model):
    def __init__(self, users, films, width):
        super().__init__()
        penalty = keras.regularizers.L2(1e-3)
        self.users = layers.Embedding(users, width, embeddings_regularizer=penalty)
        self.films = layers.Embedding(films, width)
        self.film_bias = layers.Embedding(films, 1)

    def call(self, pairs):
        user, film = pairs[:, 0], pairs[:, 1]
        match = tf.reduce_sum(self.users(user) * self.films(film), axis=1, keepdims=True)
        return 1 + 4 * tf.sigmoid(match + self.film_bias(film))


keras.utils.set_random_seed(16)
model = Recommender(25, 30, width=4)
model.compile(
    keras.optimizers.Adam(0.03), "mse", metrics=[keras.metrics.RootMeanSquaredError(name="rmse")]
)
history = model.fit(pairs, ratings, batch_size=32, epochs=4, verbose=0)

# %% after
scores = model.predict(np.array([[3, film] for film in range(30)]), verbose=0)[:, 0]
extra = {"top_films": np.argsort(-scores)[:3]}
