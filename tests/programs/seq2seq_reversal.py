"""A GRU encoder and decoder learn to reverse digits by teacher forcing, then decode greedily."""

# %% setup
import keras
import numpy as np
from keras import layers

START = 10
source = np.random.default_rng(9).integers(0, 10, (65, 4))
target = source[:, ::-1].copy()
shifted = np.concatenate([np.full((65, 1), START), target[:, :-1]], axis=1)

# %% train
keras.utils.set_random_seed(9)
embed = layers.Embedding(11, 6)
heard, said = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
_, state = layers.GRU(10, return_state=True)(embed(heard))
decoded = layers.GRU(10, return_sequences=True)(embed(said), initial_state=state)
model = keras.Model([heard, said], layers.Dense(10, activation="softmax")(decoded))
model.compile(keras.optimizers.RMSprop(0.01, clipnorm=0.1), "sparse_categorical_crossentropy")
history = model.fit([source, shifted], target, batch_size=16, epochs=3, verbose=0)

answer = np.full((1, 4), START)
for place in range(3):
    scores = model.predict([source[:1], answer], verbose=0)
    answer[0, place + 1] = scores[0, place].argmax()
extra = {"answer": answer, "scores": scores}
