"""The Keras callbacks around a real `fit`, with what they report caught on its way to Ray."""

import numpy as np
import pytest

pytestmark = [pytest.mark.full, pytest.mark.no_ray]


@pytest.fixture
def callbacks():
    from glue_ray_magics.legacy import keras_callbacks

    return keras_callbacks


@pytest.fixture
def fit(callbacks, monkeypatch):
    def fit(callback):
        reports = []
        monkeypatch.setattr(
            callbacks.session,
            "report",
            lambda metrics, checkpoint: reports.append((list(metrics), checkpoint is not None)),
        )
        keras = callbacks.keras
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=["mae"])
        rows = np.zeros((4, 1))
        model.fit(rows, rows, batch_size=2, epochs=2, callbacks=[callback], verbose=0)
        return reports

    return fit


def test_each_event_has_its_own_frequency(callbacks, fit):
    callback = callbacks.Callback("mae", on=["train_batch_end", "epoch_end"], frequency=[0, 2])
    assert fit(callback) == [(["mae"], False)] * 5 + [(["mae"], True)]


def test_checkpoints_and_metrics_have_their_own_events(callbacks, fit):
    callback = callbacks.ReportCheckpointCallback("train_end", metrics={"error": "loss"})
    assert fit(callback) == [(["error"], False), (["error"], False), (["error"], True)]


def test_a_subclass_can_override_a_hook(callbacks, fit):
    class WithEpoch(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            super().on_epoch_end(epoch, logs={"epoch": epoch})

    assert fit(WithEpoch()) == [(["epoch"], True)] * 2


def test_mistakes_are_named(callbacks, fit):
    with pytest.raises(ValueError, match="no event 'validation_end'"):
        callbacks.Callback(on="validation_end")
    with pytest.raises(KeyError, match="no metric 'accuracy'"):
        fit(callbacks.Callback("accuracy"))
