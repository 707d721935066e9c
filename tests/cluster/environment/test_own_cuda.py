"""What a node installs, given what the head got."""

import pytest

from glue_ray_magics.cluster.environment import own_cuda
from glue_ray_magics.cluster.environment.inventory import Inventory
from tests.cluster.environment.conftest import added_by

pytestmark = pytest.mark.no_ray

HEADS = ["tf-keras==2.22.0", "nvidia-cudnn-cu12==9.9", "buffers==7.0", "bolt==1.0"]


@pytest.fixture
def node(machine, monkeypatch):
    monkeypatch.setattr(own_cuda, "_DRIVER", str(machine.folder / "driver"))
    machine.has("tensorflow", "2.19.0", requires=["buffers<6"], extras=["and-cuda"])
    machine.has("buffers", "5.0")
    return machine


def wanted(node, asked, pins):
    return own_cuda.for_this_node(asked, pins, Inventory(node.base_paths))


@pytest.mark.parametrize("name", ["tensorflow", "tensorflow-cpu"])
def test_a_node_keeps_its_cuda_build_and_gets_the_rest(node, name):
    node.has("nvidia-cudnn-cu12", "9.3")
    for package in (f"{name}==2.22.0", "tf-keras==2.19.0", "bolt==2.0", *HEADS):
        node.index.add(*package.split("=="))
    built = node.build(*wanted(node, [name, "bolt"], [f"{name}==2.22.0", *HEADS]))
    assert added_by(built) == ["bolt-1.0", "tf_keras-2.19.0"]
    assert node.version(built, "tensorflow") == "2.19.0"


def test_a_driver_marks_an_image_that_has_cuda_outside_python(node):
    pins = ["tensorflow==2.22.0", *HEADS]
    assert wanted(node, ["kit"], pins) == ["kit", *pins]
    (node.folder / "driver").touch()
    assert wanted(node, ["kit"], pins) == ["kit", "tensorflow", "bolt==1.0"]


def test_a_version_that_the_user_names_comes_with_cuda(node):
    node.has("nvidia-cudnn-cu12", "9.3")
    got = wanted(node, ["tensorflow-cpu==2.22.*"], ["tensorflow-cpu==2.22.0", *HEADS])
    assert got == ["tensorflow[and-cuda]==2.22.*", "buffers==7.0", "bolt==1.0"]
