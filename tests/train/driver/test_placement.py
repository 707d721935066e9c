import collections
import socket
import sys
from dataclasses import replace

import pytest

from glue_ray_magics.link.errors import ResourceError
from glue_ray_magics.train.core.places import Node
from glue_ray_magics.train.driver.placement import Offer, Shape, make_plan, settle
from glue_ray_magics.train.keras.strategy import ports

pytestmark = pytest.mark.no_ray

PLAIN = [Node(name, "10.0.0.1", 8, 0) for name in "abc"]
MIXED = [Node("a", "10.0.0.1", 4, 0), Node("b", "10.0.0.2", 8, 2), Node("c", "10.0.0.3", 8, 1)]


def plan_for(shape, offer):
    return make_plan(settle(shape, offer)[0], offer)


def ids_of(plan):
    return "".join(place.node.id for place in plan.places)


@pytest.mark.parametrize(
    ("shape", "nodes", "limit", "ids", "gpus"),
    [
        (Shape(), PLAIN, None, "abc", 0),
        (Shape(), PLAIN, 2, "ab", 0),
        (Shape(workers=1), PLAIN, 3, "a", 0),
        (Shape(workers=5), PLAIN, 2, "ababa", 0),
        (Shape(min_workers=3), PLAIN, 2, "aba", 0),
        (Shape(), MIXED, 3, "bcb", 1),
        (Shape(), MIXED, 1, "bb", 1),
        (Shape(workers=2), MIXED, 3, "bc", 1),
        (Shape(workers=4), MIXED, 3, "abca", 0),
        (Shape(workers=4, min_workers=2), MIXED, 3, "bcb", 1),
        (Shape(gpus=2), MIXED, 3, "b", 2),
        (Shape(gpus=0.5), MIXED, 3, "bcbcbb", 0.5),
        (Shape(gpus=0.6), MIXED, 3, "bcb", 0.6),
        (Shape(gpus=0.1, workers=3), MIXED, 3, "bcb", 0.1),
        (Shape(cpus=8, gpus=0), MIXED, 3, "bc", 0),
    ],
)
def test_places(shape, nodes, limit, ids, gpus):
    plan = plan_for(shape, Offer(nodes, limit))
    assert ids_of(plan) == ids
    assert all(place.gpus == gpus for place in plan.places)
    assert all(place.neighbours == ids.count(place.node.id) for place in plan.places)


@pytest.mark.parametrize(
    "shape", [Shape(gpus=3), Shape(cpus=9), Shape(workers=4, gpus=1), Shape(workers=100_000)]
)
def test_what_cannot_fit_is_refused_with_what_there_is(shape):
    with pytest.raises(ResourceError, match="8 CPUs and 2 GPUs"):
        settle(shape, Offer(MIXED, 3))


@pytest.mark.parametrize("limit", [None, 2, 5000])
def test_an_autoscaler_is_not_asked_for_what_no_cluster_has(limit):
    with pytest.raises(ResourceError, match="100000 workers do not fit"):
        settle(Shape(workers=100_000), Offer([], limit, later=None))


def test_more_workers_than_gpus_is_said_with_a_share_that_fits():
    shape, notice = settle(Shape(workers=7), Offer(MIXED, 3))
    assert shape.gpus == 0
    assert "trains on CPUs: it asks for 7 workers, and the session has 3 GPUs" in notice
    assert "--gpus 0.33," in notice
    assert len(plan_for(Shape(workers=7, gpus=0.33), Offer(MIXED, 3)).places) == 7
    assert settle(Shape(workers=7, gpus=0), Offer(MIXED, 3))[1] is None


def test_gpus_that_other_work_holds_are_waited_for_last():
    offer = Offer(MIXED, 3, taken={"b": 1.5})
    plan = plan_for(Shape(), offer)
    assert (ids_of(plan), plan.wanted, plan.for_taken_gpus) == ("c", 3, 2)
    assert ids_of(plan_for(Shape(workers=1), replace(offer, limit=1))) == "c"
    assert ids_of(plan_for(Shape(gpus=0.5), offer)) == "bcc"


@pytest.mark.parametrize(
    ("shape", "up", "limit", "expected"),
    [
        (Shape(), [], 3, ("", 3, 3)),
        (Shape(workers=4), PLAIN[:1], 2, ("aa", 4, 1)),
        (Shape(workers=1), PLAIN[:1], 3, ("a", 1, 0)),
        (Shape(gpus=1), [], 2, ("", 2, 2)),
        (Shape(gpus=1), MIXED[:2], 3, ("bb", 6, 2)),
        # A plain script has no ceiling, and must not start a node for each worker.
        (Shape(workers=4), PLAIN[:1], None, ("aaaa", 4, 0)),
        (Shape(workers=4), [], None, ("", 4, 1)),
        (Shape(workers=5, gpus=1), MIXED[:2], None, ("bb", 5, 2)),
    ],
)
def test_nodes_to_ask_an_autoscaler_for(shape, up, limit, expected):
    plan = plan_for(shape, Offer(up, limit, later=None))
    assert (ids_of(plan), plan.wanted, plan.missing_nodes) == expected


def test_a_thousand_workers():
    eights = [Node(f"n{number}", f"10.0.0.{number}", 96, 8) for number in range(125)]
    whole = plan_for(Shape(), Offer(eights, 125))
    assert set(collections.Counter(place.node for place in whole.places).values()) == {8}
    assert (len(whole.places), whole.nodes, whole.missing_nodes) == (1000, 125, 0)

    growing = plan_for(Shape(workers=1000, min_workers=64), Offer(eights[:10], 125, later=None))
    assert (len(growing.places), growing.wanted) == (80, 1000)
    assert (growing.missing_nodes, growing.for_missing_nodes) == (115, 920)

    small = [Node(f"n{number}", "10.0.0.1", 2, 0) for number in range(1200)]
    assert [place.node for place in plan_for(Shape(), Offer(small, 1000)).places] == small[:1000]
    with pytest.raises(ResourceError, match=r"at most 1000 .* 96 CPUs and 8 GPUs \(125 nodes\)"):
        settle(Shape(workers=1001, gpus=1), Offer(eights, 125))


@pytest.mark.skipif(sys.platform != "linux", reason="reads an option that only Linux has")
def test_a_listener_is_kept_to_loopback():
    with socket.socket() as listener:
        listener.bind(("0.0.0.0", 0))
        assert ports.keep_to_loopback(listener.getsockname()[1])
        assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\0"
