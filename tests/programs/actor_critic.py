"""Actor and critic share a layer; one tape records a whole episode of steering towards zero."""

# %% setup
import keras
import numpy as np
import tensorflow as tf
from keras import layers


def steer(state, action):
    speed = 0.8 * state[1] + (0.2 if action else -0.2)
    state = np.array([state[0] + speed, speed], "float32")
    return state, 1 - abs(float(state[0])), abs(state[0]) > 1.5


# %% train
keras.utils.set_random_seed(22)
inputs = keras.Input((2,))
shared = layers.Dense(12, activation="relu")(inputs)
model = keras.Model(
    inputs, [layers.Dense(2, activation="softmax")(shared), layers.Dense(1)(shared)]
)
optimizer, huber = keras.optimizers.Adam(0.01), keras.losses.Huber()

history = {"loss": [], "reward": []}
for _ in range(5):
    state = np.random.uniform(-0.5, 0.5, 2).astype("float32")
    steps, rewards = [], []
    with tf.GradientTape() as tape:
        for _ in range(8):
            chances, value = model(state[None])
            action = int(np.random.random() < float(chances[0, 1]))
            state, reward, done = steer(state, action)
            steps.append((tf.math.log(chances[0, action]), value))
            rewards.append(reward)
            if done:
                break
        loss, future = 0.0, 0.0
        for (log_chance, value), reward in zip(steps[::-1], rewards[::-1]):
            future = reward + 0.95 * future
            advantage = future - tf.stop_gradient(value[0, 0])
            loss += huber(tf.constant([[future]]), value) - log_chance * advantage
    gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 5.0)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights))
    history["loss"].append(float(loss))
    history["reward"].append(sum(rewards))
