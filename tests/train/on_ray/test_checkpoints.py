"""`--checkpoint`. An exception stops these fits, which spares a new group for each."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from glue_ray_magics.train.driver.resume_points import INTERVAL_VARIABLE
from glue_ray_magics.train.errors import CheckpointError, WorkerError
from tests.support.s3 import BUCKET, stand_in_for_s3
from tests.train.on_ray import disturbed
from tests.train.on_ray.comparing import START, assert_close, results

STOP = disturbed.ONCE.format(step=16, fault="raise KeyError")
SMALL = """
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense({units})])
model.compile("{optimizer}", "mse")
history = model.fit(x, y, batch_size=16, epochs={epochs}, verbose=0)
"""


def small(units=1, optimizer="adam", epochs=2):
    return SMALL.format(units=units, optimizer=optimizer, epochs=epochs)


def stop_and_resume(shell, source, options="--checkpoint run"):
    disturbed.arm()
    assert isinstance(shell.attempt(f"%%distributed {options}\n{source}").error, WorkerError)
    shell.run(f"{START}; del model")
    return shell.run(f"%%distributed {options}\n{source}")


def is_keras_2(shell):
    return not shell.run("keras.Model.__module__").value.startswith("keras")


def kinds():
    for kind, keras in itertools.product(disturbed.INPUTS, ("keras2", "keras3")):
        is_in_ci = (kind, keras) in (("arrays", "keras3"), ("pipeline", "keras2"))
        yield pytest.param(kind, keras, marks=pytest.mark.full if is_in_ci else pytest.mark.soak)


@pytest.mark.parametrize(("kind", "either_keras"), list(kinds()), indirect=["either_keras"])
def test_a_fit_resumes_from_the_step_of_its_snapshot(either_keras, kind, monkeypatch):
    shell, source = either_keras, disturbed.cell(kind, STOP)
    wanted = disturbed.undisturbed(shell, source, "" if kind == "shard" else None)
    monkeypatch.setenv(INTERVAL_VARIABLE, "0.000001")
    outcome = stop_and_resume(shell, source)
    step = 4 if kind in ("arrays", "repeated", "generator") else 8
    # Keras 2 counts an iteration for the step that finds the end of the data.
    step -= kind == "unknown_length" and is_keras_2(shell)
    where = f"epoch {3 if step == 4 else 2}, step {step}"
    folder = Path("run").absolute()
    assert disturbed.notices(outcome) == [
        f"The fit resumes from {where}, by the snapshot in {folder}."
    ]
    disturbed.assert_as_undisturbed(shell, wanted)


@pytest.mark.full
def test_an_epoch_in_an_order_that_cannot_be_had_again_is_begun_again(shell, monkeypatch):
    monkeypatch.setenv(INTERVAL_VARIABLE, "0.000001")
    source = disturbed.cell("pipeline", STOP).replace("seed=3", "seed=os.urandom(3)[0] + 257 * n")
    disturbed.arm()
    shell.attempt(f"%%distributed --checkpoint run\nn = 1{source}")
    outcome = shell.run(f"%%distributed --checkpoint run\nn = 2{source}")
    assert "resumes from epoch 2, by" in outcome.err
    assert "gives other batches than before" in outcome.err
    assert int(shell["model"].optimizer.iterations) == 40


def test_a_finished_fit_is_not_trained_again_unless_it_gets_more_epochs(shell):
    shell.run(f"{START}\n{small(epochs=4)}")
    longer = results(shell)
    shell.run(START)
    shell.run(f"%%distributed --checkpoint run\n{small()}")
    finished = results(shell)
    outcome = shell.run(f"%%distributed --checkpoint run\n{small()}")
    assert "after epoch 2, with nothing left to train" in outcome.err
    assert_close(results(shell), finished)
    shell.run(START)
    outcome = shell.run(f"%%distributed --checkpoint run\n{small(epochs=4)}")
    assert "resumes from epoch 3" in outcome.err
    assert_close(results(shell), longer)


@pytest.mark.full
def test_each_fit_of_a_cell_has_its_own_snapshot(shell):
    source = f"{small()}\nfirst = model.get_weights()[0]\n{disturbed.cell('arrays', STOP)}"
    source += "extra['first'] = first"
    wanted = disturbed.undisturbed(shell, source)
    outcome = stop_and_resume(shell, source)
    assert outcome.err.count("The fit resumes") == 2
    disturbed.assert_as_undisturbed(shell, wanted)


def test_a_snapshot_that_does_not_fit_is_named_and_left_alone(shell):
    shell.run(f"%%distributed --checkpoint run\n{small()}")
    file = Path("run/fit-1.npz")

    def refusal(source):
        before = file.read_bytes()
        error = shell.attempt(f"%%distributed --checkpoint run\n{source}").error
        assert isinstance(error, CheckpointError)
        assert file.read_bytes() == before
        return str(error)

    assert "among its weights, (1,) where this has (2,)" in refusal(small(units=2))
    assert "among its optimizers, Adam where this has SGD" in refusal(small(optimizer="sgd"))
    assert "from epoch 2, and this fit ends with epoch 1" in refusal(small(epochs=1))
    with np.load(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    header = json.dumps({**json.loads(arrays["header"].tobytes()), "format": 2})
    np.savez(file, **{**arrays, "header": np.frombuffer(header.encode(), np.uint8)})
    assert "has format 2, and this release reads up to 1" in refusal(small())
    file.write_bytes(file.read_bytes()[:-40])
    assert "fit-1.npz is damaged" in refusal(small())


def test_a_place_that_cannot_hold_snapshots_is_refused_before_the_cell_runs(shell):
    Path("file").touch()
    for path, cause in [("file/run", "Cannot keep snapshots in"), ("gs://a/b", "or an s3:// URL")]:
        error = shell.attempt(f"%%distributed --checkpoint {path}\nopen('ran', 'w')").error
        assert isinstance(error, CheckpointError)
        assert cause in str(error)
    assert not Path("ran").exists()


@pytest.mark.full
def test_the_first_format_of_a_snapshot_resumes(either_keras):
    shell = either_keras
    major = 2 if is_keras_2(shell) else 3
    shutil.copytree(Path(__file__).with_name("snapshots") / f"keras{major}", "run")
    source = disturbed.cell()
    wanted = disturbed.undisturbed(shell, source)
    assert "from epoch 3" in shell.run(f"%%distributed --checkpoint run\n{source}").err
    assert_close(results(shell), wanted)


@pytest.mark.full
def test_models_are_saved_to_and_loaded_from_s3(either_keras, monkeypatch):
    with stand_in_for_s3(monkeypatch) as s3:
        either_keras.run(f"""
            %%distributed
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
            model.compile("adam", "mse")
            each = "s3://{BUCKET}/epochs/{{epoch}}.weights.h5"
            saver = keras.callbacks.ModelCheckpoint(each, save_weights_only=True)
            model.fit(x, y, epochs=2, callbacks=[saver], verbose=0)
            model.save("s3://{BUCKET}/model.keras")
            again = keras.models.load_model("s3://{BUCKET}/model.keras")
        """)
        keys = [item["Key"] for item in s3.list_objects_v2(Bucket=BUCKET)["Contents"]]
        error = either_keras.attempt("%%distributed\nmodel.save('s3://absent/model.keras')").error
    assert keys == ["epochs/1.weights.h5", "epochs/2.weights.h5", "model.keras"]
    trained, loaded = (either_keras[name].get_weights()[0] for name in ("model", "again"))
    np.testing.assert_array_equal(loaded, trained)
    assert "s3://absent/model.keras" in str(error)
    assert "NoSuchBucket" in str(error)


def test_a_cell_with_no_fit_is_told_that_nothing_is_kept(shell):
    assert "none was seen" in shell.run("%%distributed --checkpoint run\npass").err
