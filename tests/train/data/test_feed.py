"""Sharing rows out and summing arrays, among ranks that are threads here."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from glue_ray_magics.train.core import shared_sum
from glue_ray_magics.train.data import blocks, sources
from glue_ray_magics.train.data.feed import Feed
from glue_ray_magics.train.errors import DataError
from tests.train.threads import on_ranks

pytestmark = pytest.mark.no_ray


def run_epochs(source_for, size, batch_size, shuffle=False, limit=None):
    """For two epochs, the rows of each step, in rank order."""

    def read(rank):
        with Feed(rank, source_for(rank.index), batch_size, shuffle, "fit", limit, 5) as feed:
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


class Blocks(blocks.RayRows):
    def __init__(self, parts):
        super().__init__(parts, lambda columns: (columns["id"],))

    def _blocks(self):
        return ((len(part), {"id": part}) for part in self._data)

    def _fetch(self, block):
        return block


sizes = st.lists(st.integers(0, 40), min_size=1, max_size=4)


@settings(max_examples=40)
@given(sizes, st.integers(1, 4), st.integers(1, 50), st.booleans(), st.booleans())
def test_each_row_comes_once_in_full_batches(lengths, size, batch_size, shuffle, streamed):
    ids = np.arange(sum(lengths))
    source = Blocks(np.split(ids, np.cumsum(lengths)[:-1])) if streamed else sources.Arrays((ids,))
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
    monkeypatch.setattr(blocks, "WINDOW_BYTES", 800)
    source = Blocks(np.split(np.arange(1000), 20))
    rows = flat(run_epochs(lambda _: source, 2, 7, shuffle=True)[0])
    assert rows != sorted(rows) == list(range(1000))
    assert max(rows[:90]) < 100


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_datasets_batches_depend_on_neither_the_ranks_nor_its_blocks(shuffle, monkeypatch):
    monkeypatch.setattr(blocks, "WINDOW_BYTES", 800)
    first, *others = (
        run_epochs(lambda _, n=parts: Blocks(np.array_split(np.arange(300), n)), size, 7, shuffle)
        for size, parts in [(1, 1), (2, 40), (3, 7)]
    )
    assert others == [first, first]
    assert (first[0] != first[1]) == shuffle


def test_each_rank_converts_only_its_own_rows_and_all_get_one_type():
    converted = []

    def read(rank):
        source = Blocks([np.arange(3), np.arange(3) + 3.5])
        source._convert = lambda columns: converted.append(len(columns["id"])) or (columns["id"],)
        return [step.parts[0][0] for step in Feed(rank, source, 6, False, "fit").epoch()]

    (first,), (second,) = on_ranks(2, read)
    assert (first.dtype, second.dtype, converted) == (float, float, [3, 3])


@pytest.mark.parametrize("bad", [None, np.ones((3, 2))], ids=["unreadable", "other shape"])
def test_a_bad_block_is_an_error_on_every_rank(bad):
    def read(rank):
        with pytest.raises(TypeError if bad is None else DataError):
            list(Feed(rank, Blocks([np.ones((3, 1)), bad]), 6, False, "fit").epoch())

    on_ranks(2, read)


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
