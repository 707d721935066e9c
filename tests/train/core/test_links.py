import dataclasses
import socket
import threading

import numpy as np
import pytest

from glue_ray_magics.train.core import links, sum_plan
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


@pytest.mark.parametrize("shared_memory", ["1", "0"])
@pytest.mark.parametrize("size", [2, 3, 6, 8, 9])
def test_sums_in_the_background_let_other_exchanges_pass(size, shared_memory, monkeypatch):
    monkeypatch.setenv(links.SHARED_MEMORY, shared_memory)
    random = np.random.default_rng(0)
    buckets = [random.normal(size=(size, n)).astype("f4") for n in (600_001, 5, 40_000)]

    def work(index, own):
        waits, news = [], []
        for bucket in buckets:
            waits.append(own.start_sum("", bucket[index].copy(), np.array([index, 0.5])))
            news.append(own.gather_all("news", index))
        assert news == [list(range(size))] * 3
        return [wait() for wait in waits]

    first, *others = on_links(size, work)
    for (total, tally), bucket in zip(first, buckets, strict=True):
        np.testing.assert_allclose(total, bucket.sum(0), atol=1e-5)
        assert tally.tolist() == [sum(range(size)), size / 2]
    np.testing.assert_equal(others, [first] * (size - 1))


def test_a_started_sum_crosses_while_its_rank_does_other_work(monkeypatch):
    monkeypatch.setenv(links.SHARED_MEMORY, "0")
    has_arrived = threading.Event()

    def work(index, own):
        wait = own.start_sum("", np.ones(5_000_000, "f4"), links.NO_TALLY)  # fits no socket
        assert index or has_arrived.wait(60)
        total = wait()[0]
        has_arrived.set()
        return total.min(), total.max()

    assert on_links(2, work) == [(2, 2)] * 2


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_rank_0_sends_what_the_plan_says_and_no_more_than_another(size, monkeypatch):
    monkeypatch.setenv(links.SHARED_MEMORY, "0")

    def work(index, own):
        before = own.sent_bytes
        own.sum("", np.ones(240_000, "f4"))
        summed = own.sent_bytes
        assert own.broadcast("", None if index else bytes(100_000)) == bytes(100_000)
        return summed - before, own.sent_bytes - summed

    sums, broadcasts = zip(*on_links(size, work), strict=True)
    assert sums == (pytest.approx(sum_plan.traffic(0, size, 240_000, 4)[0], rel=1e-3),) * size
    assert max(broadcasts) < 201_000


def test_a_sum_with_a_lost_worker_ends_and_leaves_nothing_to_the_next_roster(monkeypatch):
    monkeypatch.setenv(links.SHARED_MEMORY, "0")
    done = threading.Barrier(3, timeout=60)

    def work(rank):
        own, total = links.Links(rank, "127.0.0.1"), None
        own.connect()
        if rank.slot != 1:  # That one falls silent, as a lost node does.
            stale = [own.start_sum("", np.full(10**6, 7.0), links.NO_TALLY) for _ in range(2)]
            rank.lost.add(1)
            with pytest.raises(links.PeerFailedError):
                stale[0]()
            rank.regroup(dataclasses.replace(rank.roster, number=1, slots=(0, 2), members=2))
            own.connect()
            total = set(own.start_sum("", np.ones(10**6), links.NO_TALLY)()[0])
        done.wait()
        own.close()
        return total

    assert on_ranks(3, work) == [{2}, None, {2}]
    for thread in threading.enumerate():
        if thread.name == "sums":
            thread.join(60)
            assert not thread.is_alive()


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

    def after_a_stranger(own, other, address, secret, is_for_sums):
        addresses.append(address)
        with dial(own, other, address, b"a guess", is_for_sums) as stranger:
            assert stranger.recv(1) == b""
        return dial(own, other, address, secret, is_for_sums)

    monkeypatch.setattr(links.Links, "_dial", after_a_stranger)

    def work(index, own):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(addresses[0])
        return own.gather_all("", index)

    assert on_links(2, work) == [[0, 1]] * 2
