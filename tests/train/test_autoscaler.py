"""Groups on a cluster that has no node to run them until its autoscaler starts one."""

import contextlib
import os
import re
import secrets

import pytest
import ray
from ray._private.authentication_test_utils import reset_auth_token_state

from glue_ray_magics.link.errors import ResourceError
from glue_ray_magics.train.core import ray_state
from glue_ray_magics.train.driver import nodes, reservations, waiting
from glue_ray_magics.train.driver.placement import Shape
from glue_ray_magics.train.driver.runner import Runner
from glue_ray_magics.train.driver.screen import Screen
from glue_ray_magics.train.driver.warm_group import WarmGroup
from tests.support.notebook import wait_until
from tests.train.autoscaled import autoscaled_cluster
from tests.train.quiet_ray import quiet_ray_environment


@pytest.fixture
def connect(tmp_path):
    def connect(version, limit, **node_types):
        patch.setenv(nodes.NODE_LIMIT, str(limit))
        address = stack.enter_context(autoscaled_cluster(tmp_path, version, node_types))
        stack.callback(ray.shutdown)
        ray.init(address=address, log_to_driver=False, _node_ip_address="127.0.0.1")
        wait_until(lambda: ray_state.autoscaler().is_present, 30)

    with contextlib.ExitStack() as stack:
        stack.callback(reset_auth_token_state)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        for name, value in {**quiet_ray_environment(tmp_path), **token}.items():
            patch.setenv(name, value)
        reset_auth_token_state()  # Ray has read these already
        yield connect


@pytest.mark.parametrize(
    "version", [pytest.param(1, marks=pytest.mark.soak), pytest.param(2, marks=pytest.mark.full)]
)
def test_a_cell_waits_for_its_nodes_and_says_so(connect, version, monkeypatch, capsys):
    monkeypatch.setattr(waiting, "_QUIET_SECONDS", 0)
    connect(version, limit=2, plain=({"CPU": 1}, 3))
    runner = Runner({})
    with pytest.raises(ResourceError, match="100000 workers do not fit"):
        runner.run("pass", Shape(workers=100_000))
    assert runner.run("world_size", Shape(workers=2)) == 2
    said = capsys.readouterr()
    # The autoscaler may have begun before the first line.
    assert re.search(r"for 2 nodes \((asked for|\d starting)\): there is room for 0 of 2", said.err)
    assert "for 2 nodes (2 starting)" in said.err
    assert "Starting 2 workers on 2 nodes." in said.out
    assert len(nodes.live_nodes()) == 2
    runner.stop()


@pytest.mark.soak
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("gpus", [0, 1])
def test_a_group_starts_at_its_minimum_and_grows(connect, version, gpus, monkeypatch):
    """The ceiling is raised once the group runs, which stands for a node that is slow to come."""
    connect(version, limit=1, only=({"CPU": 1, "GPU": gpus}, 2))
    monkeypatch.setattr(reservations, "_UNHEEDED_SECONDS", 4)
    warm = WarmGroup([], True, lambda reason: None, set)
    group = warm.start(Shape(gpus=gpus, min_workers=1), Screen())
    assert group.slots == [0]
    os.environ[nodes.NODE_LIMIT] = "4"  # more than the cluster has
    assert wait_until(group.recruit, 90) == [1]
    assert group.places[1].node != group.places[0].node
    assert group.wanted == 4
    warm.stop()


@pytest.mark.soak
@pytest.mark.parametrize("version", [1, 2])
def test_what_the_autoscaler_does_not_bring_is_not_waited_for(connect, version, monkeypatch):
    connect(version, limit=3, plain=({"CPU": 2}, 1))
    monkeypatch.setattr(reservations, "_UNHEEDED_SECONDS", 3)
    monkeypatch.setattr(waiting, "UNHEEDED_SECONDS", 6)
    with pytest.raises(ResourceError, match=r"No node has 1 CPUs and 1 GPUs.* starts none"):
        waiting.wait_for_room(Shape(gpus=1), print)
    said = []
    _, plan = waiting.wait_for_room(Shape(workers=2), said.append)
    assert (len(plan.places), plan.nodes) == (2, 1)
    assert said[-1].startswith("Only 1 of 2 nodes are up")
    assert ray_state.pending_demands() == []
