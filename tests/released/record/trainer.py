"""A trainer's saved file, what it should hold, and a plain pickle of a part of its model."""

import pickle

import numpy as np
import ray

import glue_ray_magics
from glue_ray_magics.link.keras_models import optimizer_variables
from glue_ray_magics.train import TFTrainer
from tests.released import examples
from tests.released.record.values import write_json


def _state(model):
    return {
        "weights": [each.tolist() for each in model.get_weights()],
        "optimizer": [each.numpy().tolist() for each in optimizer_variables(model)],
        "predictions": np.asarray(model(examples.INPUTS)).tolist(),
    }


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
    # Keras pickles a model in its own way, which names nothing of ours. This attribute does.
    (folder / "get_weights.pickle").write_bytes(pickle.dumps(model.optimizer.get_weights))
