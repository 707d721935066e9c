"""Sharing rows out and summing arrays, among ranks that are threads here."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glue_ray_magics.train.core import shared_sum
from glue_ray_magics.train.data import sources
from glue_ray_magics.train.data.feed import Feed
from tests.train.threads import on_ranks

pytestmark = pytest.mark.no_ray


def run_epochs(source_for, size, batch_size, shuffle=False, limit=None):
    """For two epochs, the rows of each step, in rank order."""

    def read(rank):
        with Feed(rank, source_for(rank.index), batch_size, shuffle, "fit", limit) as feed:
            return [list(feed.epoch()) for _ in range(2)]

    def rows(steps):
        parts = [step.parts[0][0].tolist() for step in steps]
        assert all(step.counts == list(map(len, parts)) for step in steps)
        assert all(step.layout == steps[0].layout for step in steps)
        return [row for part in parts for row in part]

    views = on_ranks(size, read)
    return [[rows(steps) for steps in zip(*epoch, strict=True)] for epoch in zip(*views)]


def flat(epoch):
    return [row for step in epoch for row in step]


class Blocks(sources.RayRows):
    def _blocks(self):
        return iter(self._dataset)


sizes = st.lists(st.integers(0, 40), min_size=1, max_size=4)


@settings(max_examples=40)
@given(sizes, st.integers(1, 4), st.integers(1, 50), st.booleans(), st.booleans())
def test_each_row_comes_once_in_full_batches(blocks, size, batch_size, shuffle, streamed):
    ids = np.arange(sum(blocks))
    parts = [(part,) for part in np.split(ids, np.cumsum(blocks)[:-1])]
    source = Blocks(parts, None) if streamed else sources.Arrays((ids,))
    for epoch in run_epochs(lambda _: source, size, batch_size, shuffle):
        assert (sorted if shuffle else list)(flat(epoch)) == ids.tolist()
        assert all(len(step) == batch_size for step in epoch[:-1])


@settings(max_examples=40)
@given(sizes, st.integers(1, 50), st.booleans())
def test_so_do_the_rows_of_unequal_and_empty_shards(shards, batch_size, shuffle):
    ids = np.arange(sum(shards))
    parts = np.split(ids, np.cumsum(shards)[:-1])
    for epoch in run_epochs(lambda i: sources.Arrays((parts[i],)), len(parts), batch_size, shuffle):
        assert sorted(flat(epoch)) == ids.tolist()


def test_a_stream_is_shuffled_within_its_window(monkeypatch):
    monkeypatch.setattr(sources, "WINDOW_BYTES", 800)
    source = Blocks([(part,) for part in np.split(np.arange(1000), 20)], None)
    rows = flat(run_epochs(lambda _: source, 2, 7, shuffle=True)[0])
    assert rows != sorted(rows) == list(range(1000))
    assert max(rows[:90]) < 100


def test_an_epoch_with_a_limit_goes_on_where_the_last_stopped():
    source = sources.Arrays((np.arange(10),))
    assert run_epochs(lambda _: source, 2, 3, limit=1) == [[[0, 1, 2]], [[3, 4, 5]]]
    assert list(map(flat, run_epochs(lambda _: source, 2, 5, limit=2))) == [list(range(10))] * 2


@pytest.mark.parametrize("size", [2, 3, 5])
def test_arrays_of_any_length_are_summed_alike_on_all_ranks(size, monkeypatch, tmp_path):
    monkeypatch.setattr(shared_sum, "SLOT_BYTES", 64)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    random = np.random.default_rng(0)
    rounds = [random.normal(size=(size, n)).astype(f"f{4 + 4 * (n % 2)}") for n in range(100)]

    def work(rank):
        shared = shared_sum.SharedSum.connect(rank.index, size, rank.exchange)
        return [shared.sum(values[rank.index], lambda: rank.exchange("")) for values in rounds]

    for totals in on_ranks(size, work):
        for total, values in zip(totals, rounds, strict=True):
            np.testing.assert_array_equal(total, sum(values))
    assert not list(tmp_path.iterdir())


def test_no_rank_shares_memory_if_one_is_on_another_machine(monkeypatch):
    def open_unless_far(self, folder, index, size):
        if index == 2:
            raise FileNotFoundError(folder)

    monkeypatch.setattr(shared_sum.SharedSum, "__init__", open_unless_far)
    connect = shared_sum.SharedSum.connect
    assert on_ranks(3, lambda rank: connect(rank.index, 3, rank.exchange)) == [None] * 3
