"""A checkpoint of Ray AIR's kind, in each form that a user can store."""

import pickle

import numpy as np

from glue_ray_magics.legacy.model_checkpoints import TensorflowCheckpoint
from glue_ray_magics.legacy.preprocessors import Concatenator


class _Model:
    def get_weights(self):
        return [np.array([[2.0], [3.0]]), np.array([1.0])]


def record(folder):
    preprocessor = Concatenator(exclude=["y"])
    checkpoint = TensorflowCheckpoint.from_model(_Model(), preprocessor=preprocessor)
    checkpoint.to_directory(folder / "folder")
    (folder / "checkpoint.pickle").write_bytes(pickle.dumps(checkpoint))
    (folder / "checkpoint.bytes").write_bytes(checkpoint.to_bytes())
