"""A total that differs among ranks is pointed out, whatever it is called."""

import datetime
import os
import time
import timeit

import pytest

from glue_ray_magics.train.worker.own_values import names_in_cell

pytestmark = pytest.mark.no_ray

NAMESPACE = {"time": time, "os": os, "clock": timeit.default_timer, "datetime": datetime.datetime}


@pytest.mark.parametrize(
    "source",
    [
        "total = timesteps + len(batch)",
        "total = total + ranking_loss",
        "total = runtime_errors",
        "total = count(batch['time'])",
        "total = batch.time.sum()",
        "total = validate(model, verbose=rank == 0)",
        "total = matrix_rank(batch)",
        "total = rank * 0\ntotal += loss",
        "began = time.time()\ntotal = 0\ntotal += loss * (time.time() - began)",
        "total = {}\ntotal['hits'] = hits\ntotal['seconds'] = time.time()",
    ],
)
def test_a_total_is_not_taken_for_a_timing_or_a_rank(source):
    assert "total" not in names_in_cell(source, NAMESPACE)


@pytest.mark.parametrize(
    "source",
    [
        "own = time.time()",
        "a = clock()\nb = clock()\nown = round(b - a, 2)",
        "a = time.monotonic()\nspent = time.monotonic() - a\nown = rows / spent",
        "own = 0.0\na = time.perf_counter()\nown += time.perf_counter() - a",
        "a = datetime.now()\nown = (datetime.now() - a).total_seconds()",
        "own = seed + rank",
        "own = dist.get_rank() == 0",
        "own = int(os.environ['LOCAL_RANK'])",
        "own: int = os.getpid()",
        "for own, _ in shard(loader): pass",
        "own += hits\nshard.sum({'hits': own})",
    ],
)
def test_timings_ranks_and_summed_values_are_not_pointed_out(source):
    assert "own" in names_in_cell(source, NAMESPACE)
