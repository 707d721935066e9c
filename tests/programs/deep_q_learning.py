"""DQN in a corridor: a replay buffer, a target network and train_on_batch."""

# %% setup
import keras
import numpy as np
from keras import layers

LENGTH = 5
STATES = np.eye(LENGTH, dtype="float32")


def walk(place, action):
    place = max(0, place + (1 if action else -1))
    done = place == LENGTH - 1
    return place, 1.0 if done else -0.05, done


# %% train
keras.utils.set_random_seed(21)
rng = np.random.default_rng(21)
model = keras.Sequential(
    [keras.Input((LENGTH,)), layers.Dense(12, activation="relu"), layers.Dense(2)]
)
model.compile(keras.optimizers.Adam(0.01), keras.losses.Huber())
target = keras.models.clone_model(model)
target.set_weights(model.get_weights())

replay, place, history = [], 0, {"loss": []}
for step in range(48):
    if rng.random() < 1 - step / 60:
        action = int(rng.integers(2))
    else:
        action = int(np.argmax(model(STATES[[place]])[0]))
    reached, reward, done = walk(place, action)
    replay.append((place, action, reward, reached, done))
    place = 0 if done else reached
    if step % 3 == 0:
        chosen = rng.choice(len(replay), min(len(replay), 8), replace=False)
        places, actions, rewards, nexts, ends = map(np.array, zip(*(replay[i] for i in chosen)))
        future = target.predict_on_batch(STATES[nexts]).max(axis=1)
        values = np.array(model.predict_on_batch(STATES[places]))
        values[np.arange(len(chosen)), actions] = rewards + 0.9 * future * ~ends
        history["loss"].append(float(model.train_on_batch(STATES[places], values)))
    if step % 12 == 11:
        target.set_weights(model.get_weights())
extra = {"values": model.predict_on_batch(STATES)}
