import socket

import numpy as np
import pytest

from glue_ray_magics.train.core import links
from glue_ray_magics.train.errors import TrainingError
from tests.train.threads import on_ranks

pytestmark = pytest.mark.no_ray


def on_links(size, work):
    def run(rank):
        own = links.Links(rank, "127.0.0.1")
        own.connect()
        try:
            return work(rank.index, own)
        finally:
            own.close()

    return on_ranks(size, run)


@pytest.mark.parametrize("shared_memory", ["1", "0"])
@pytest.mark.parametrize("size", [2, 3, 5])
def test_all_ranks_get_the_same_sum(size, shared_memory, monkeypatch):
    monkeypatch.setenv(links.SHARED_MEMORY, shared_memory)
    random = np.random.default_rng(0)
    rounds = [random.normal(size=(size, n)).astype("f4") for n in (0, 1, 17_000, 1_500_001)]
    for totals in on_links(size, lambda n, own: [own.sum("", each[n]) for each in rounds]):
        for total, values in zip(totals, rounds, strict=True):
            np.testing.assert_array_equal(total, sum(values))


def test_a_rank_that_closes_leaves_none_waiting():
    def work(index, own):
        if index:
            with pytest.raises(links.PeerFailedError):
                own.receive("news", [index - 1])
        return own.lost_a_peer

    assert on_links(3, work) == [False, True, True]


def test_ranks_that_are_out_of_step_say_where():
    def work(index, own):
        with pytest.raises(TrainingError) as caught:
            own.gather_all(["fit", "predict"][index], None)
        return str(caught.value)

    assert "rank 0 is at fit and rank 1 at predict" in on_links(2, work)[0]


def test_a_stranger_is_turned_away_and_the_port_then_closes(monkeypatch):
    dial, addresses = links.Links._dial, []

    def after_a_stranger(own, other, address, secret):
        addresses.append(address)
        with dial(own, other, address, b"a guess") as stranger:
            assert stranger.recv(1) == b""
        return dial(own, other, address, secret)

    monkeypatch.setattr(links.Links, "_dial", after_a_stranger)

    def work(index, own):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(addresses[0])
        return own.gather_all("", index)

    assert on_links(2, work) == [[0, 1]] * 2
