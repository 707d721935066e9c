"""A trainer's saved file, and its model as a user can pickle it and as `%pull` sends it."""

import pickle

import numpy as np
import ray
import tensorflow as tf

import glue_ray_magics
from glue_ray_magics.link.keras_models import optimizer_variables
from glue_ray_magics.train import TFTrainer
from tests.released import examples
from tests.released.record.values import write_json, write_transfer


def _state(model):
    return {
        "weights": [each.tolist() for each in model.get_weights()],
        "optimizer": [each.numpy().tolist() for each in optimizer_variables(model)],
        "predictions": np.asarray(model(examples.INPUTS)).tolist(),
    }


def _lookup_model():
    """Its vocabulary and its table are pickled in ways that plain layers are not."""
    given = tf.keras.Input((1,), dtype="string")
    model = tf.keras.Model(given, tf.keras.layers.StringLookup(vocabulary=["fig", "pear"])(given))
    model.counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    model.counts.insert(["fig"], tf.constant([7], tf.int64))
    return model


def record(folder):
    ray.init("local", num_cpus=4, object_store_memory=100_000_000, include_dashboard=False)
    on_workers = ray.remote(lambda: __import__("glue_ray_magics").__file__)
    assert ray.get(on_workers.remote()) == glue_ray_magics.__file__
    trainer = TFTrainer(*examples.trainer_arguments(), num_replicas=2)
    for _ in range(3):
        trainer.train()
    trainer.save(folder / "trainer.npz")
    model = trainer.get_model()
    trainer.train()
    expected = {"epoch": 3, **_state(model), "an_epoch_later": _state(trainer.get_model())}
    trainer.shutdown()
    ray.shutdown()
    write_json(folder / "expected.json", expected)
    write_transfer(folder / "models", {"model": model, "lookup": _lookup_model()})
    # Keras pickles a model and an optimizer in its own ways. This attribute is what we add.
    (folder / "get_weights.pickle").write_bytes(pickle.dumps(model.optimizer.get_weights))
    for name, value in (("model", model), ("optimizer", model.optimizer)):
        try:
            data = pickle.dumps(value)
            print("PICKLE", name, len(data), b"glue_ray" in data)
            pickle.loads(data)
        except Exception as error:
            print("PICKLE", name, repr(error))
