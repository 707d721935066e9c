import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glue_ray_magics.cluster.agent.message_log import MessageLog, number_of
from glue_ray_magics.link.frames import Frame

pytestmark = pytest.mark.no_ray


def entry(number, size=1000):
    return Frame("message", {}, [str(number).encode().ljust(size)])


def read_all(log, after):
    frames = []
    while batch := log.read(after, timeout=0):
        frames += batch
        after = number_of(batch[-1])
    return frames


def check_accounted_for(frames, after, last):
    """Every number is in one entry or one gap, in order. Returns the entries' numbers."""
    kept = []
    for frame in frames:
        after += frame.body["count"] if frame.kind == "gap" else 1
        assert number_of(frame) == after
        if frame.kind != "gap":
            assert int(bytes(frame.buffers[0])) == after
            kept.append(after)
    assert after == last
    return kept


steps = st.lists(st.tuples(st.integers(5, 6000), st.booleans(), st.integers(0, 9)), max_size=80)


@given(steps, st.sampled_from([0, 20_000, 10**9]))
def test_a_reader_gets_each_entry_once_or_a_gap_and_never_loses_an_essential(steps, disk_bytes):
    with tempfile.TemporaryDirectory() as folder:
        log = MessageLog(Path(folder), memory_bytes=8000, disk_bytes=disk_bytes)
        frames, essentials, cursor = [], set(), 0
        for number, (size, essential, luck) in enumerate(steps, 1):
            assert log.append(entry(number, size), essential=essential) == number
            essentials |= {number} if essential else set()
            assert sum(path.stat().st_size for path in Path(folder).iterdir()) <= disk_bytes
            if luck == 0:
                frames += log.read(cursor, timeout=0)
                cursor = number_of(frames[-1])
                log.release(cursor)
        kept = check_accounted_for(frames + read_all(log, cursor), 0, len(steps))
        assert essentials <= set(kept)
        assert disk_bytes < 10**9 or len(kept) == len(steps)
        log.release(len(steps))
        assert list(Path(folder).iterdir()) == []


def test_a_disk_that_takes_nothing_costs_output_but_not_replies(tmp_path):
    log = MessageLog(tmp_path / "absent", memory_bytes=8000)
    for number in range(1, 101):
        log.append(entry(number), essential=number == 10)
    frames = read_all(log, 0)
    assert [frame.kind for frame in frames[:3]] == ["gap", "message", "gap"]
    assert {10, 100} <= set(check_accounted_for(frames, 0, 100))


def test_a_damaged_file_reads_as_a_gap(tmp_path):
    log = MessageLog(tmp_path, memory_bytes=8000)
    for number in range(1, 21):
        log.append(entry(number))
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert 1 not in check_accounted_for(read_all(log, 0), 0, 20)
