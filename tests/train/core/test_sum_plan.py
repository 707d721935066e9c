"""The plan of a sum, at sizes of group that no test could start."""

import numpy as np
import pytest

from glue_ray_magics.train.core import sum_plan

pytestmark = pytest.mark.no_ray

SIZES = [2, 3, 4, 6, 8, 61, 64, 256, 1000]


def follow(size, length):
    """Plays all plans, on ranges and not on arrays. Returns which ranks are in each one's sum."""
    plans = [sum_plan.rounds(index, size, length, 4) for index in range(size)]
    held = [(slice(0, length), [index]) for index in range(size)]
    for meetings in zip(*plans, strict=True):
        before, held = held, []
        for index, (team, pieces, is_cut) in enumerate(meetings):
            assert all(meetings[other] == meetings[index] for other in team)
            whole = before[index][0]
            assert all(before[other][0] == whole for other in team)
            if is_cut:
                starts, stops = zip(*((piece.start, piece.stop) for piece in pieces), strict=True)
                assert (*starts, whole.stop) == (whole.start, *stops)
            else:
                assert all(piece == whole for piece in pieces)
            held.append((pieces[team.index(index)], [n for o in team for n in before[o][1]]))
    return [ranks for _, ranks in held]


@pytest.mark.parametrize("length", [7, 5_000_001])
@pytest.mark.parametrize("size", SIZES)
def test_each_rank_is_added_once_and_in_one_order(size, length):
    assert follow(size, length) == [list(range(size))] * size


@pytest.mark.parametrize("size", [*SIZES, 997])
def test_no_rank_sends_more_than_twice_the_array(size):
    sent = [sum_plan.traffic(index, size, 5_000_000, 4)[0] for index in (0, size // 2, size - 1)]
    np.testing.assert_allclose(sent, 2 * 20e6 * (size - 1) / size, rtol=1e-3)


def test_a_thousand_ranks_need_few_partners_and_waits():
    assert max(len(sum_plan.partners(index, 1000)) for index in range(1000)) == 16
    assert sum_plan.traffic(0, 1000, 5_000_000, 4)[1] == 9
    assert sum_plan.traffic(0, 1000, 10, 8) == (16 * 80, 5)
