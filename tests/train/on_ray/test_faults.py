"""Each fault is caused for real. Afterwards the session has the model, and cells work."""

import os
import re
import signal
import threading
import time

import numpy as np
import pytest

from glue_ray_magics.train.driver import stalls, supervisor
from glue_ray_magics.train.driver.screen import RankOutput
from glue_ray_magics.train.errors import StallError, WorkerDiedError, WorkerError
from tests.support.notebook import wait_until
from tests.train.on_ray.conftest import add_node

# Runs FAULT on one rank in the middle of the third epoch, having saved each epoch's weights.
FIT = """%%distributed --max-restarts 0
stream = (n for n in range(3))
class Trouble(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        if rank == 0:
            np.save(f"epoch{{epoch + 1}}.npy", self.model.get_weights()[0])
    def on_train_batch_begin(self, batch, logs):
        if rank == {rank} and int(self.model.optimizer.iterations) == 10:
            open("faulted", "w").close()
            {fault}
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, y, batch_size=16, epochs=10000, callbacks=[Trouble()])
"""


def fit_with(shell, fault, rank=1):
    shell.names.pop("model", None)
    return shell.attempt(FIT.format(fault=fault, rank=rank))


def assert_has_epoch(shell, epoch):
    np.testing.assert_array_equal(shell["model"].get_weights()[0], np.load(f"epoch{epoch}.npy"))
    assert int(shell["model"].optimizer.iterations) == 4 * epoch


def assert_trains_on_from(shell, epoch):
    assert_has_epoch(shell, epoch)
    assert_trains_on(shell, 4 * epoch)


def assert_trains_on(shell, steps):
    shell.run("%%distributed\nmodel.fit(x, y, batch_size=16)")
    assert int(shell["model"].optimizer.iterations) == steps + 4


def assert_is_as_it_stopped(shell):
    """As in one process: with the third epoch's first steps, and the history of two."""
    steps = int(shell["model"].optimizer.iterations)
    assert 10 <= steps <= 11
    assert len(shell["model"].history.history["loss"]) == 2
    assert_trains_on(shell, steps)


def when_faulted(action):
    def wait():
        wait_until(lambda: os.path.exists("faulted"), 120)
        action()

    threading.Thread(target=wait, daemon=True).start()


def test_an_error_on_all_ranks_keeps_the_workers_and_what_was_assigned(shell):
    before = shell.on_ranks("os.getpid()")
    error = shell.attempt("%%distributed\nso_far = 1\n1 / 0").error
    assert str(error) == "ZeroDivisionError on ranks 0, 1: division by zero"
    assert shell["so_far"] == 1
    assert shell.on_ranks("os.getpid()") == before


def test_an_exception_on_one_rank_ends_the_cell_with_its_traceback(shell):
    outcome = fit_with(shell, "raise KeyError('only here')")
    assert time.time() - os.path.getmtime("faulted") < 10
    assert isinstance(outcome.error, WorkerError)
    assert str(outcome.error) == "KeyError on rank 1: 'only here'"
    assert "line 10, in on_train_batch_begin" in outcome.error.trace
    assert "ollective" not in outcome.out + outcome.err
    assert_is_as_it_stopped(shell)
    assert shell.on_ranks("next(stream)") == [0, 0]


@pytest.mark.full
def test_an_error_inside_the_step_is_told_from_its_echoes(shell):
    error = shell.attempt("""
        %%distributed
        class Check(keras.layers.Layer):
            def call(self, x):
                tf.debugging.assert_less(x, 47.0, "a bad row")  # in a step with no check
                return x
        model = keras.Sequential([keras.Input((1,)), Check(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.arange(64.0)[:, None], y, batch_size=16, shuffle=False)
    """).error
    assert (error.kind, error.ranks) == ("InvalidArgumentError", (1,))
    assert "a bad row" in str(error)
    # The gradients do not depend on the assertion, so the failing step's update races with it.
    assert int(shell["model"].optimizer.iterations) in (2, 3)


def test_an_interrupt_stops_all_ranks_and_keeps_the_workers(shell, interrupt):
    before = shell.on_ranks("os.getpid()")
    when_faulted(interrupt)
    outcome = fit_with(shell, "time.sleep(1.2)")
    assert isinstance(outcome.error, KeyboardInterrupt)
    assert_is_as_it_stopped(shell)
    assert shell.on_ranks("(os.getpid(), next(stream))") == [(pid, 0) for pid in before]


def test_an_interrupt_loses_no_line_that_was_on_its_way(shell, interrupt, monkeypatch):
    add = RankOutput.add

    def add_as_the_interrupt_comes(*arguments):
        monkeypatch.setattr(RankOutput, "add", add)
        signal.raise_signal(signal.SIGINT)
        add(*arguments)

    monkeypatch.setattr(RankOutput, "add", add_as_the_interrupt_comes)
    cell = "%%distributed\nif rank == 0: print('last words')\nwhile True: time.sleep(0.05)"
    outcome = shell.attempt(cell)
    assert isinstance(outcome.error, KeyboardInterrupt)
    assert "last words" in outcome.out


@pytest.mark.full
def test_an_interrupt_ends_workers_that_do_not_heed_it(shell, interrupt):
    before = shell.on_ranks("os.getpid()")
    when_faulted(interrupt)
    shell.names.pop("Trouble", None)
    outcome = fit_with(shell, "time.sleep(600)", rank=0)
    assert isinstance(outcome.error, KeyboardInterrupt)
    assert re.search(r"Lost with them: (\w+, )*stream\b", outcome.err)
    assert "Trouble" in shell.names
    assert_trains_on_from(shell, 2)
    assert not set(shell.on_ranks("os.getpid()")) & set(before)


def test_a_stop_in_the_first_epoch_leaves_the_edited_model(either_keras, interrupt):
    shell = either_keras
    cell = """
        %%distributed
        units = {}
        model = keras.Sequential([keras.layers.Dense(units), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        def mark(batch, logs):
            if units == 64:
                open("faulted", "w").close()
                time.sleep(0.3)
        model.fit(x, y, 4, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=mark)])
    """
    shell.run(cell.format(16))
    when_faulted(interrupt)
    assert isinstance(shell.attempt(cell.format(64)).error, KeyboardInterrupt)
    assert (shell["units"], shell["model"].get_weights()[0].shape) == (64, (4, 64))
    assert shell.on_ranks("model.get_weights()[0].shape") == [(4, 64)] * 2


@pytest.mark.full
def test_a_rank_that_stalls_is_named_with_its_line(shell, monkeypatch):
    shell.on_ranks("1")
    monkeypatch.setattr(stalls, "NOTICE_SECONDS", 3)
    monkeypatch.setenv(stalls.TIMEOUT_VARIABLE, "6")
    outcome = fit_with(shell, "time.sleep(600)")
    named = "Rank 1 is stalled at line 10: time.sleep(600); rank 0 waits for it"
    assert isinstance(outcome.error, StallError)
    assert named in str(outcome.error)
    assert named in outcome.err
    assert int(shell["model"].optimizer.iterations) == 10


@pytest.mark.full
def test_a_fit_on_one_rank_alone_does_not_hang(shell):
    error = shell.attempt("""
        %%distributed
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        if rank == 0:
            model.predict(x)
    """).error
    assert isinstance(error, StallError)
    assert "Rank 0 is waiting at line 4: model.predict(x), and rank 1 finished" in str(error)


@pytest.mark.full
def test_a_worker_that_dies_is_named(shell):
    pids = shell.on_ranks("os.getpid()")
    error = fit_with(shell, "os.kill(os.getpid(), 9)", rank=0).error
    assert isinstance(error, WorkerDiedError)
    assert f"Rank 0 (process {pids[0]} on node" in str(error)
    assert_trains_on_from(shell, 2)


@pytest.mark.full
def test_a_worker_that_died_while_idle_is_replaced(shell):
    shell.run("%%distributed\nstream = (n for n in range(3))")
    os.kill(shell.on_ranks("os.getpid()")[1], signal.SIGKILL)
    outcome = shell.run("%%distributed\nworld_size")
    assert outcome.value == 2
    assert "Rank 1 (process" in outcome.err
    assert "stream" in outcome.err


@pytest.mark.soak
def test_a_node_that_dies_is_named(shell, cluster):
    ids = shell.on_ranks("ray.get_runtime_context().get_node_id()")
    (node,) = cluster.worker_nodes
    when_faulted(lambda: cluster.remove_node(node, allow_graceful=False))
    error = fit_with(shell, "time.sleep(600)", rank=ids.index(node.node_id)).error
    add_node(cluster)
    assert isinstance(error, WorkerDiedError)
    assert f"on node {node.node_id[:8]}" in str(error)
    assert_trains_on_from(shell, 2)


SLOW_MODULE = """
import os, time
if os.environ["TEST_RANK"] == "0":
    open("importing", "w").close()
    for _ in range(150):
        time.sleep(0.01)
open(f"imported{os.environ['TEST_RANK']}", "w").close()
"""


def test_another_ranks_error_leaves_no_library_half_imported(shell, tmp_path, monkeypatch):
    """A half-imported Keras would leave TensorFlow unpatched on that rank, for every later cell."""
    monkeypatch.setattr(supervisor, "_STOP_SECONDS", 60)
    (tmp_path / "slow_library.py").write_text(SLOW_MODULE)
    before = shell.on_ranks("os.getpid()")
    error = shell.attempt("""
        %%distributed
        __import__("sys").path.append(os.getcwd())
        os.environ["TEST_RANK"] = str(rank)
        try:
            __import__("slow_library")
        finally:
            __import__("sys").path.pop()
            del os.environ["TEST_RANK"]
        while rank == 0 or not os.path.exists("importing"):
            time.sleep(0.01)
        raise KeyError("only here")
    """).error
    assert str(error) == "KeyError on rank 1: 'only here'"
    assert os.path.exists("imported0")
    assert shell.on_ranks("os.getpid()") == before
