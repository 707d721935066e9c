"""Workers are killed for real, and each fit ends as it does in one undisturbed process."""

import os
import random
import signal
import threading
import time

import psutil
import pytest

from glue_ray_magics.train.driver import stalls
from glue_ray_magics.train.errors import WorkerDiedError
from tests.support.notebook import wait_until
from tests.train.on_ray import disturbed
from tests.train.on_ray.conftest import add_node


def killing(pids, step=16, how=signal.SIGKILL):
    disturbed.arm()
    return disturbed.ONCE.format(step=step, fault=f"[os.kill(p, {int(how)}) for p in {pids}]")


def once_logged(epochs, action):
    """Acts from outside the cell, once its log has this many epochs."""

    def has_logged():
        with open("log.csv") as log:
            return len(log.readlines()) > epochs

    def wait():
        wait_until(lambda: os.path.exists("log.csv") and has_logged(), 120)
        action()

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    return thread


@pytest.mark.parametrize(
    ("victim", "kind"),
    [
        (0, "arrays"),
        *(pytest.param(1, kind, marks=pytest.mark.soak) for kind in ("generator", "shard")),
        *(pytest.param(0, kind, marks=pytest.mark.soak) for kind in list(disturbed.INPUTS)[1:]),
    ],
)
def test_a_fit_outlives_a_worker(shell, victim, kind):
    wanted = disturbed.undisturbed(shell, disturbed.cell(kind), "" if kind == "shard" else None)
    pid = shell.on_ranks("os.getpid()")[victim]
    source = disturbed.cell(kind, killing([pid]))
    outcome = shell.run(f"%%distributed\nopen('began', 'a').write('x')\n{source}\nworld_size")
    disturbed.assert_as_undisturbed(shell, wanted)
    (notice,) = disturbed.notices(outcome)
    assert notice.startswith(f"Rank {victim} (process {pid} on node")
    assert "goes on with 1 worker (restart 1 of 3)" in notice
    assert os.path.getsize("began") == 2
    assert outcome.value == 1


@pytest.mark.full
@pytest.mark.parametrize(
    "either_keras", ["keras2", pytest.param("keras3", marks=pytest.mark.soak)], indirect=True
)
def test_a_replacement_takes_steps_from_an_epochs_start(either_keras):
    shell = either_keras
    waiting = "sizes.append(world_size); time.sleep(2 * (world_size == 1))"
    source = "sizes = []" + disturbed.cell("arrays", waiting, "on_epoch_end", epochs=25)
    wanted = disturbed.undisturbed(shell, f"world_size = 2\n{source}")
    pid = shell.on_ranks("os.getpid()")[1]
    killer = once_logged(2, lambda: os.kill(pid, signal.SIGKILL))
    outcome = shell.run(f"%%distributed\n{source.replace('2 * (w', '0.05 + 2 * (w')}")
    killer.join()
    disturbed.assert_as_undisturbed(shell, wanted)
    assert len(disturbed.notices(outcome)) == 1
    assert (shell["sizes"][0], min(shell["sizes"]), shell["sizes"][-1]) == (2, 1, 2)


@pytest.mark.soak
def test_a_cell_that_is_safe_to_repeat_outlives_all_its_workers(shell):
    source = disturbed.cell("arrays", "time.sleep(0.3)", "on_epoch_end")
    wanted = disturbed.undisturbed(shell, source)
    pids = shell.on_ranks("os.getpid()")
    killer = once_logged(2, lambda: [os.kill(pid, signal.SIGKILL) for pid in pids])
    outcome = shell.run(f"%%distributed\n{source}")
    killer.join()
    assert "so it runs again" in outcome.err
    assert "The fit resumes from epoch" in outcome.err
    disturbed.assert_as_undisturbed(shell, wanted)


@pytest.mark.soak
def test_a_cell_that_may_have_acted_on_the_world_is_not_run_again(shell):
    source = disturbed.cell(trouble=killing(shell.on_ranks("os.getpid()")[::-1]))
    error = shell.attempt(f"%%distributed\nopen('began', 'a').write('x')\n{source}").error
    assert isinstance(error, WorkerDiedError)
    assert os.path.getsize("began") == 2
    assert int(shell["model"].optimizer.iterations) == 12


@pytest.mark.soak
def test_restarts_are_capped(shell):
    source = disturbed.cell(trouble="if self.model.optimizer.iterations == 9: os._exit(1)")
    error = shell.attempt(f"%%distributed --workers 3 --max-restarts 1\n{source}").error
    assert isinstance(error, WorkerDiedError)
    assert "Gave up after 1 restart; to allow more" in str(error)
    assert int(shell["model"].optimizer.iterations) == 6


@pytest.mark.soak
def test_a_worker_with_rows_of_its_own_cannot_be_done_without(shell):
    source = disturbed.cell(trouble=killing(shell.on_ranks("os.getpid()")[1:], step=4))
    own = "x, y = x[rank::world_size], y[rank::world_size]"
    error = shell.attempt(f"%%distributed\n{own}\n{source}").error
    assert isinstance(error, WorkerDiedError)
    assert "It had rows of its own" in str(error)


@pytest.mark.soak
def test_a_frozen_worker_is_given_up_and_killed(shell, monkeypatch):
    wanted = disturbed.undisturbed(shell, disturbed.cell())
    pid = shell.on_ranks("os.getpid()")[1]
    monkeypatch.setenv(stalls.TIMEOUT_VARIABLE, "8")
    source = disturbed.cell(trouble=killing([pid], how=signal.SIGSTOP))
    assert "stopped answering" in shell.run(f"%%distributed\n{source}").err
    disturbed.assert_as_undisturbed(shell, wanted)
    wait_until(lambda: not psutil.pid_exists(pid), 30)


def seeds():
    return [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 21))]


@pytest.mark.full
@pytest.mark.parametrize("seed", seeds())
def test_a_death_at_any_moment_leaves_an_undisturbed_runs_result(shell, cluster, seed):
    """By its seed, a run loses either rank, or a whole node, under either Keras."""
    chance, victim = random.Random(seed), [0, 1, "node"][seed % 3]
    shell.run("import keras" if seed % 2 else "from tensorflow import keras")
    kind = chance.choice(["arrays", "pipeline", "sequence", "generator"])
    options = "--workers 3" if seed % 5 == 0 else ""
    source = disturbed.cell(kind, "pass", "on_epoch_begin", epochs=25)
    wanted = disturbed.undisturbed(shell, source)
    where = "(os.getpid(), ray.get_runtime_context().get_node_id())"
    workers, node = shell.on_ranks(where, options), next(iter(cluster.worker_nodes))
    doomed = [w for w in workers if w[1] == node.node_id] if victim == "node" else [workers[victim]]

    def kill():
        time.sleep(chance.uniform(0, 0.1))
        for pid, _ in doomed:  # A node's workers would outlive its raylet by a second.
            os.kill(pid, signal.SIGKILL)
        if victim == "node":
            cluster.remove_node(node, allow_graceful=False)

    killer = once_logged(chance.randrange(1, 10), kill)
    try:
        outcome = shell.run(f"%%distributed {options}\n{source}")
    finally:
        killer.join()
        if victim == "node":
            add_node(cluster)
    assert "(restart 1 of 3)" in outcome.err
    disturbed.assert_as_undisturbed(shell, wanted)
