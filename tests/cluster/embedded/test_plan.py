import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glue_ray_magics.cluster.embedded.machine import Machine, container_limits
from glue_ray_magics.cluster.embedded.plan import GIB, plan_cluster
from glue_ray_magics.cluster.kernel.demands import can_never_fit, describe
from glue_ray_magics.link.errors import SessionStartError
from glue_ray_magics.link.spec import SessionSpec

pytestmark = pytest.mark.no_ray

LAPTOP = Machine(cores=2, memory=25 * GIB, shared_memory=24 * GIB)


def plan(machine=LAPTOP, **settings):
    return plan_cluster(SessionSpec("id", **settings), machine)


def test_the_default_is_two_nodes_like_glues():
    planned = plan()
    assert [(node.cpus, node.threads) for node in planned.nodes] == [(8, 1), (8, 1)]
    assert (planned.min_nodes, planned.notes) == (2, [])


def test_too_many_workers_start_what_fits_and_say_so():
    planned = plan(number_of_workers=25)
    assert (len(planned.nodes), planned.min_nodes) == (4, 4)
    assert "is 25" in planned.notes[0]
    assert "holds 4 nodes" in planned.notes[0]


def test_a_floor_that_cannot_be_met_is_an_error():
    with pytest.raises(SessionStartError, match=r"%min_workers 5 .* at most 4"):
        plan(number_of_workers=25, min_workers=5)


def test_a_hundred_workers_on_the_smallest_machine_are_one():
    planned = plan(Machine(1, GIB, 64 * 2**20), number_of_workers=100)
    assert len(planned.nodes) == 1
    assert "%number_of_workers is 100" in planned.notes[0]


def test_a_low_limit_on_open_files_is_a_ceiling_or_else_an_error():
    planned = plan(replace(LAPTOP, open_files=256), number_of_workers=100)
    assert len(planned.nodes) == 3
    assert "256 open files" in planned.notes[0]
    assert len(plan(replace(LAPTOP, open_files=1024), number_of_workers=100).nodes) == 4
    with pytest.raises(SessionStartError, match=r"needs 128 open files.*100 open files.*ulimit"):
        plan(replace(LAPTOP, open_files=100))


def test_object_memory_is_a_percentage_of_a_nodes_share():
    head, worker = plan(object_memory_head=50, object_memory_worker=25).nodes
    assert (head.object_store, worker.object_store) == (6 * GIB, 3 * GIB)


def test_a_large_machine_offers_its_real_cores_and_a_small_one_fewer_than_eight():
    assert plan(Machine(64, 256 * GIB, 128 * GIB)).nodes[0].cpus == 32
    assert [node.cpus for node in plan(Machine(4, 2 * GIB, GIB)).nodes] == [5]


@pytest.mark.parametrize(("room", "on_disk"), [(2 * GIB, False), (64 * 2**20, True), (0, True)])
def test_default_stores_shrink_to_dev_shm_or_else_go_to_disk(room, on_disk):
    planned = plan(Machine(2, 25 * GIB, room))
    assert planned.store_on_disk is on_disk
    assert bool(planned.notes) is (on_disk and room > 0)


@given(
    st.integers(1, 256),
    st.integers(1, 2048),
    st.integers(0, 64),
    st.integers(0, 8),
    st.integers(1, 500),
)
def test_nothing_is_counted_twice(cores, memory, shared, gpus, workers):
    machine = Machine(cores, memory * GIB, shared * GIB, tuple(map(str, range(gpus))))
    planned = plan(machine, number_of_workers=workers)
    nodes = planned.nodes
    assert 1 <= len(nodes) <= workers
    assert sum(node.threads for node in nodes) == max(cores, len(nodes))
    assert sorted(gpu for node in nodes for gpu in node.gpus) == list(machine.gpus)
    assert sum(node.memory + node.object_store for node in nodes) <= machine.memory
    assert planned.store_on_disk or sum(node.object_store for node in nodes) <= shared * GIB


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, (math.inf, math.inf)),
        ("0::/", {"memory.max": "4096", "cpu.max": "250000 100000"}, (2.5, 4096)),
        ("0::/a/b", {"a/memory.max": "100", "a/b/memory.max": "max"}, (math.inf, 100)),
        (
            "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x",
            {
                "memory/memory.limit_in_bytes": "77",
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            (0.5, 77),
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"}, (math.inf,) * 2),
    ],
)
def test_container_limits(tmp_path, membership, files, limits):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert container_limits(tmp_path, tmp_path / "membership") == limits


@pytest.mark.parametrize(
    ("bundles", "strategy", "never"),
    [
        ([{"CPU": 8}], "", False),
        ([{"CPU": 9}], "", True),
        ([{"GPU": 0.5}], "", True),
        ([{"CPU": 1, "node:127.0.0.1": 0.001}], "", False),
        ([{"CPU": 1}] * 16, "PACK", False),
        ([{"CPU": 1}] * 17, "PACK", True),
        ([{"CPU": 5}] * 3, "PACK", True),
        ([{"CPU": 0.1}] * 160, "PACK", False),
        ([{"CPU": 1}] * 3, "STRICT_SPREAD", True),
        ([{"CPU": 1}] * 9, "STRICT_PACK", True),
    ],
)
def test_what_two_nodes_can_never_hold(bundles, strategy, never):
    assert can_never_fit(bundles, strategy, [{"CPU": 8}] * 2) is never


def test_a_request_in_words():
    bundles = [{"CPU": 1}, {"CPU": 2, "memory": GIB}, {"CPU": 2, "memory": GIB}]
    assert describe(bundles) == "1 CPU and 2 times 2 CPU with 1.0 GiB of memory"
