import importlib.util

import pytest

from tests.support.transfers import Host, NearSession

pytestmark = [
    pytest.mark.no_ray,
    pytest.mark.full,
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
]


@pytest.fixture
def torch():
    return importlib.import_module("torch")


def round_trip(value):
    host = Host(NearSession())
    host.namespace["value"] = value
    host.push("value")
    del host.namespace["value"]
    host.pull("value")
    return host.namespace["value"]


@pytest.mark.parametrize(
    "sample",
    [
        "torch.randn(200, 300)",
        "torch.randn(200, 300).T",
        "torch.randn(200, 300)[::3, 7]",
        "torch.randn(4, 1).expand(4, 3)",
        "torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)",
        "torch.randn(3, dtype=torch.bfloat16)",
        "torch.randn(3, dtype=torch.complex64).conj()",
        "torch.tensor(7)",
        "torch.zeros(0, 3, dtype=torch.bool)",
        "torch.nn.Parameter(torch.randn(2))",
        "torch.eye(3).to_sparse()",
    ],
)
def test_a_tensor_makes_the_round_trip(torch, sample):
    value = eval(sample)
    found = round_trip(value)
    assert (type(found), found.requires_grad) == (type(value), value.requires_grad)
    torch.testing.assert_close(found, value, rtol=0, atol=0, check_stride="channels" in sample)


def test_a_row_travels_without_the_rest_of_its_tensor(torch):
    assert round_trip(torch.zeros(1000, 10)[3]).untyped_storage().nbytes() == 40


def test_a_module_and_its_optimizer_stay_tied(torch):
    module = torch.nn.LSTM(2, 3)
    found, optimizer = round_trip((module, torch.optim.SGD(module.parameters(), 0.1)))
    rows = torch.randn(4, 2)
    assert found(rows)[0].equal(module(rows)[0])
    found(rows)[0].sum().backward()
    optimizer.step()
    assert not found.weight_ih_l0.equal(module.weight_ih_l0)
