"""Where workers go, what they hold, and how they are replaced. The GPUs are logical ones."""

import gc
import os
import signal
import sys
import time
import weakref

import psutil
import pytest
import ray

from glue_ray_magics.link.errors import ResourceError
from glue_ray_magics.train.core import ray_state
from glue_ray_magics.train.core.messages import Call
from glue_ray_magics.train.driver import mirror, waiting
from glue_ray_magics.train.driver.placement import Shape
from glue_ray_magics.train.driver.screen import Screen
from glue_ray_magics.train.driver.warm_group import WarmGroup
from glue_ray_magics.train.errors import TrainingError
from glue_ray_magics.train.worker.actor import Worker
from tests.support.notebook import wait_until
from tests.train.on_ray.conftest import add_node

VISIBLE = "os.environ['CUDA_VISIBLE_DEVICES']"


def reservations():
    groups = ray.util.placement_group_table().values()
    return [group for group in groups if group["state"] != "REMOVED"]


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def start(cluster):
    """Starts a group apart from the shell's."""
    warm = WarmGroup([], True, lambda reason: None, set)
    yield lambda shape: warm.start(shape, Screen())
    warm.stop()


@pytest.fixture
def with_gpus(shell, cluster):
    """A third node, with two GPUs. The shell's next cell starts new workers."""
    node = add_node(cluster, num_gpus=2)
    yield node
    shell.run("%%distributed --stop")
    if node in cluster.worker_nodes:
        cluster.remove_node(node)


def test_workers_that_are_late_to_start_are_named_and_hold_nothing(start, monkeypatch):
    class LateWorker(Worker):
        def process_id(self):
            time.sleep(600)

    held = len(reservations())
    monkeypatch.setattr("glue_ray_magics.train.driver.group.Worker", LateWorker)
    monkeypatch.setenv("GLUE_RAY_WORKER_START_SECONDS", "1")
    with pytest.raises(TrainingError, match=r"Rank 0 .* did not start in 1 s.*%start_timeout"):
        start(Shape(workers=2))
    wait_until(lambda: len(reservations()) <= held, 60)


def test_a_frozen_worker_that_is_given_up_is_killed_and_replaced(start):
    group = start(Shape(workers=2))
    frozen = group.pids[1]
    os.kill(frozen, signal.SIGSTOP)
    group.give_up(1)
    assert (group.wanted, group.slots) == (2, [0])
    assert wait_until(group.recruit, 60) == [2]
    assert group.places[2] == group.places[1]
    assert ray.get(group.call(2, Call.PROCESS_ID)) == group.pids[2]
    wait_until(lambda: has_ended(frozen), 30)
    assert (group.recruit(), group.slots) == ([], [0, 2])


@pytest.mark.soak
def test_a_worker_is_replaced_when_its_node_is_gone(with_gpus, start, cluster):
    other = add_node(cluster, num_gpus=1)
    try:
        group = start(Shape())
        lost = [slot for slot in group.slots if group.places[slot].node.id == with_gpus.node_id]
        cluster.remove_node(with_gpus, allow_graceful=False)
        for slot in group.slots:
            group.give_up(slot)
        # The reservation now lacks two bundles, and its third must still take a worker.
        (slot,) = wait_until(group.recruit, 60)
        assert (len(lost), group.places[slot].node.id, group.wanted) == (2, other.node_id, 3)
        new = add_node(cluster, num_gpus=2)
        ready = []
        wait_until(lambda: ready.extend(group.recruit()) or len(ready) == 2, 60)
        assert {group.places[slot].node.id for slot in ready} == {new.node_id}
        cluster.remove_node(new)
    finally:
        cluster.remove_node(other)


def test_too_many_workers_are_refused_and_the_group_is_kept(shell):
    before = shell.on_ranks("os.getpid()")
    error = shell.attempt("%%distributed --workers 100000\npass").error
    assert isinstance(error, ResourceError)
    assert "100000 workers do not fit" in str(error)
    assert shell.on_ranks("os.getpid()") == before


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each worker has a copy")
def test_a_large_array_is_held_once_and_a_write_stays_on_its_rank(shell):
    shell.run("""
        big = np.arange(2.0**21)
        table = pd.DataFrame({"a": big + 1})
        def files():
            with open("/proc/self/maps") as maps:
                return {line.split()[4] for line in maps if "memfd:glue-ray-" in line}
    """)
    first, second = shell.on_ranks("(big.sum(), table.a.sum(), files())[2]")
    assert first == second
    assert len(first) == 2
    shell.run("%%distributed\nbig[rank] = -1\nbig[2:] += 1\ntable.loc[5, 'a'] *= 2")
    assert shell.on_ranks("[*big[:3], table.a[5]]") == [[-1, 1, 3, 12], [0, -1, 3, 12]]
    assert [*shell["big"][:3], shell["table"].a[5]] == [-1, 1, 3, 12]
    shell.run("del big, table")
    assert shell.on_ranks("files()") == [set(), set()]


@pytest.mark.full
def test_each_gpu_gets_a_worker_which_gives_it_up_to_other_work(with_gpus, shell, capsys):
    shell.run("%%distributed\nstream = (n for n in range(3))")
    assert sorted(shell.on_ranks(VISIBLE)) == ["0", "1"]
    (reserved,) = reservations()
    assert [bundle["GPU"] for bundle in reserved["bundles"].values()] == [1, 1]

    assert ray.get(ray.remote(num_gpus=2)(lambda: "ran").remote(), timeout=60) == "ran"
    wait_until(lambda: "Other work waits for GPUs" in capsys.readouterr().err, 10)
    assert reservations() == []

    outcome = shell.run(f"%%distributed --gpus 0.5 --workers 3 --stop\n{VISIBLE}")
    assert "stream went with them." in outcome.err
    assert "Starting 3 workers on 1 node, with 0.5 GPU each." in outcome.out
    assert outcome.value in ("0", "1")
    wait_until(lambda: ray.available_resources().get("GPU") == 2, 10)


@pytest.mark.soak
def test_training_on_cpus_beside_gpus_is_never_silent(with_gpus, shell):
    assert "trains on CPUs: it asks for 3" in shell.run("%%distributed --workers 3\npass").err
    if shell["tf"].config.list_physical_devices("GPU"):
        pytest.skip("TensorFlow has a real GPU here")
    cell = """
        %%distributed
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(x, y, verbose=0)
        os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]
    """
    outcome = shell.run(cell)
    assert outcome.err.count("holds a GPU that TensorFlow") == 1
    assert "tensorflow[and-cuda]==" in outcome.err
    assert outcome.value == "true"
    assert "GPU" not in shell.run(cell).err


@pytest.mark.soak
def test_a_group_starts_on_the_free_gpus_and_grows_between_cells(with_gpus, shell, monkeypatch):
    monkeypatch.setattr(waiting, "PATIENCE_SECONDS", 3)
    others = ray.util.placement_group([{"GPU": 1}])
    assert others.wait(30)
    wait_until(lambda: ray_state.free_gpus()[with_gpus.node_id] == 1, 10)
    outcome = shell.run("%%distributed\nstream = (n for n in range(3))\nworld_size")
    assert outcome.value == 1
    assert "for GPUs that other work holds: there is room for 1 of 2 workers" in outcome.err
    monkeypatch.setenv(waiting.TIMEOUT_VARIABLE, "1")
    with pytest.raises(ResourceError, match="Gave up after 1 s of waiting for GPUs"):
        waiting.wait_for_room(Shape(gpus=1), print)
    monkeypatch.delenv(waiting.TIMEOUT_VARIABLE)

    ray.util.remove_placement_group(others)
    wait_until(lambda: ray_state.free_gpus()[with_gpus.node_id] == 1, 10)
    outcome = shell.run("%%distributed\ndel stream\nworld_size")
    assert outcome.value == 1
    assert "room for 2 workers, not 1. --restart uses it, but loses" in outcome.err
    assert shell.run("%%distributed\nworld_size").value == 2


def test_a_replaced_model_is_freed_everywhere(shell, monkeypatch):
    monkeypatch.setattr(mirror, "_GARBAGE_BYTES", 1)
    cell = """
        %%distributed
        layers = [keras.layers.Dense(3, "swish"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile("adam", "mse")
        model.fit(x, y, verbose=0)
        # The handle owns the memory, and a graph can keep it without its variable.
        _kernels = [*globals().get("_kernels", []), weakref.ref(model.layers[0].kernel.handle)]
    """
    shell.run("import gc, weakref")
    shell.run("%%distributed\ngc.disable()")
    gc.disable()
    try:
        shell.run(cell)
        first = weakref.ref(shell["model"])
        shell.run(cell)
        assert first() is None
        assert shell.on_ranks("[each() is None for each in _kernels]") == [[True, False]] * 2
    finally:
        gc.enable()
        shell.run("%%distributed\ngc.enable()")
