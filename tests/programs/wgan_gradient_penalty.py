"""WGAN-GP: two critic updates a step, each with nested tapes. The data carries the noise."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(19)
angles = rng.uniform(0, 2 * np.pi, 66)
ring = np.stack([2 + np.cos(angles), np.sin(angles)], axis=1).astype("float32")
noise = rng.normal(size=(66, 3)).astype("float32")
shares = rng.random((66, 1)).astype("float32")


# %% train
class Wasserstein(keras.Model):
    def __init__(self, generator, critic):
        super().__init__()
        self.generator, self.critic = generator, critic
        self.generator_optimizer = keras.optimizers.Adam(2e-3, beta_1=0.5, beta_2=0.9)
        self.critic_optimizer = keras.optimizers.Adam(5e-3, beta_1=0.5, beta_2=0.9)

    def penalty(self, between):
        with tf.GradientTape() as tape:
            tape.watch(between)
            scores = self.critic(between)
        slopes = tf.norm(tape.gradient(scores, between), axis=1)
        return tf.reduce_mean(tf.square(slopes - 1))

    def train_step(self, batch):
        real, share = batch["real"], batch["share"]
        fake = self.generator(batch["noise"])
        weights = self.critic.trainable_weights
        for _ in range(2):
            with tf.GradientTape() as tape:
                distance = tf.reduce_mean(self.critic(real)) - tf.reduce_mean(self.critic(fake))
                critic_loss = 10 * self.penalty(share * real + (1 - share) * fake) - distance
            self.critic_optimizer.apply_gradients(zip(tape.gradient(critic_loss, weights), weights))

        weights = self.generator.trainable_weights
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(self.critic(self.generator(batch["noise"])))
        self.generator_optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"critic_loss": critic_loss, "generator_loss": loss}


keras.utils.set_random_seed(19)
model = Wasserstein(
    keras.Sequential([keras.Input((3,)), layers.Dense(8, activation="tanh"), layers.Dense(2)]),
    keras.Sequential(
        [keras.Input((2,)), layers.Dense(8, activation="tanh"), layers.Dense(1, use_bias=False)]
    ),
)
model.compile()
dataset = tf.data.Dataset.from_tensor_slices({"real": ring, "noise": noise, "share": shares})
history = model.fit(dataset.batch(16), epochs=3, verbose=0)
