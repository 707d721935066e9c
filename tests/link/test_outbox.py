"""How a record stream's bytes are cut into posts. Times are given, never measured."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glue_ray_magics.backends.jobs.mailboxes import CAPACITY
from glue_ray_magics.link.dashboard.outbox import Capacity, Outbox

pytestmark = pytest.mark.no_ray


def post_all_that_may_go(outbox):
    loads = []
    while outbox.has_room_for_a_post() and outbox.ready_bytes():
        loads.append(outbox.take(0))
    return loads


def seconds_of_each_round(outbox, bytes_per_second, rounds, round_trip=0.06):
    """The posts of a round share the line. A small request goes first, as in a transfer."""
    outbox.clear()
    outbox.add(b"open", more=False)
    outbox.on_posted(outbox.take(0), round_trip)
    for _ in range(rounds):
        outbox.clear()
        outbox.add(bytes(13 * 2**20), more=False)
        loads = post_all_that_may_go(outbox)
        seconds = round_trip + sum(load.size for load in loads) / bytes_per_second
        for load in loads:
            outbox.on_posted(load, seconds)
        outbox.on_acknowledged(1, 2**40)
        yield seconds, loads


def test_a_long_fast_line_is_soon_full():
    *_, (_, loads) = seconds_of_each_round(Outbox(CAPACITY), 2e8, rounds=5, round_trip=0.3)
    assert [load.size for load in loads] == [CAPACITY.payload_bytes] * CAPACITY.posts_at_once


@pytest.mark.parametrize("round_trip", [0.002, 0.03, 0.06])
def test_a_line_gets_what_it_holds_and_little_more(round_trip):
    *_, (_, loads) = seconds_of_each_round(Outbox(CAPACITY), 1e8, 12, round_trip)
    held = 1e8 * round_trip / CAPACITY.payload_bytes
    assert max(2, held) <= len(loads) <= 2 * held + 2


@pytest.mark.parametrize("bytes_per_second", [2e4, 2e5, 2e6])
def test_on_a_slow_line_no_post_takes_long_enough_to_look_like_silence(bytes_per_second):
    rounds = list(seconds_of_each_round(Outbox(CAPACITY), bytes_per_second, rounds=10))
    assert all(loads and seconds < 7 for seconds, loads in rounds)


def test_a_line_that_slows_down_gets_less():
    outbox = Outbox(CAPACITY)
    list(seconds_of_each_round(outbox, 1e8, rounds=12, round_trip=0.2))
    first, *later = (seconds for seconds, _ in seconds_of_each_round(outbox, 1e6, rounds=4))
    assert first > 10
    assert max(later) < 2


def test_a_record_waits_for_the_rest_of_its_frame_unless_the_stream_closes():
    outbox = Outbox(CAPACITY)
    outbox.add(b"half", more=True)
    assert not outbox.ready_bytes()
    outbox.flush()
    assert outbox.ready_bytes() == 4


@given(st.lists(st.tuples(st.integers(1, 700), st.booleans()), max_size=30), st.integers())
def test_every_byte_leaves_once_in_order_and_within_the_capacity(writes, seed):
    chance = random.Random(seed)
    capacity = Capacity(payload_bytes=200, window_bytes=500, window_records=4, posts_at_once=3)
    outbox = Outbox(capacity)
    unwritten = [(random.Random(size).randbytes(size), more) for size, more in writes]
    unwritten.append((b"end", False))
    wanted = b"".join(data for data, _ in unwritten)
    records, under_way, received = [], [], 0
    while unwritten or outbox.size:
        if unwritten and chance.random() < 0.5:
            data, more = unwritten.pop(0)
            outbox.add(data, more=more)
        elif outbox.has_room_for_a_post() and outbox.ready_bytes():
            under_way.append(outbox.take(len(records)))
            records.append(b"".join(under_way[-1].pieces))
            assert len(records[-1]) <= capacity.payload_bytes
            assert len(records[received:]) <= capacity.window_records
            assert sum(map(len, records[received:])) <= capacity.window_bytes
        elif under_way:
            outbox.on_posted(under_way.pop(chance.randrange(len(under_way))), 0.01)
        elif received < len(records):
            received += 1
            outbox.on_acknowledged(received, sum(map(len, records[:received])))
        else:
            assert unwritten, "the outbox is stuck"
            data, more = unwritten.pop(0)
            outbox.add(data, more=more)
    assert b"".join(records) == wanted
