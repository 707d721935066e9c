import socket
import sys

import pytest

from glue_ray_magics.link.errors import ResourceError
from glue_ray_magics.train.core.places import Node
from glue_ray_magics.train.driver.placement import Shape, assign_places
from glue_ray_magics.train.keras.strategy import ports

pytestmark = pytest.mark.no_ray

PLAIN = [Node(name, "10.0.0.1", 8, 0) for name in "abc"]
MIXED = [Node("a", "10.0.0.1", 4, 0), Node("b", "10.0.0.2", 8, 2), Node("c", "10.0.0.3", 8, 1)]


@pytest.mark.parametrize(
    ("shape", "nodes", "limit", "ids", "gpus"),
    [
        (Shape(), PLAIN, None, "abc", 0),
        (Shape(), PLAIN, 2, "ab", 0),
        (Shape(workers=1), PLAIN, 3, "a", 0),
        (Shape(workers=5), PLAIN, 2, "ababa", 0),
        (Shape(), MIXED, 3, "bc", 1),
        (Shape(workers=3), MIXED, 3, "bcb", 1),
        (Shape(workers=4), MIXED, 3, "abca", 0),
        (Shape(gpus=2), MIXED, 3, "b", 2),
        (Shape(cpus=8, gpus=0), MIXED, 3, "bc", 0),
    ],
)
def test_places(shape, nodes, limit, ids, gpus):
    places = assign_places(shape, nodes, limit)
    assert "".join(place.node.id for place in places) == ids
    assert all(place.gpus == gpus for place in places)
    assert all(place.neighbours == ids.count(place.node.id) for place in places)


@pytest.mark.parametrize("shape", [Shape(gpus=3), Shape(cpus=9), Shape(workers=4, gpus=1)])
def test_what_cannot_fit_is_refused_with_what_there_is(shape):
    with pytest.raises(ResourceError, match="8 CPUs and 2 GPUs"):
        assign_places(shape, MIXED, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads an option that only Linux has")
def test_a_listener_is_kept_to_loopback():
    with socket.socket() as listener:
        listener.bind(("0.0.0.0", 0))
        assert ports.keep_to_loopback(listener.getsockname()[1])
        assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\0"
