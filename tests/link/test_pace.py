"""When a notebook looks for answers during an upload. The clock is the test's own."""

import contextlib

import pytest

from glue_ray_magics.backends.jobs.dial import PACE
from glue_ray_magics.link.dashboard import pace

pytestmark = pytest.mark.no_ray


class Clock(contextlib.nullcontext):
    """Stands in for `time`, and for a condition whose waits take no real time."""

    now = 1000.0

    def monotonic(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds + 1e-9

    def notify(self):
        pass


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    monkeypatch.setattr(pace, "time", made)
    return made


@pytest.fixture
def looks(clock):
    made = pace.Looks(PACE)
    made._changed = clock
    return made


def pause(looks, clock):
    began = clock.now
    looks.wait()
    return round(clock.now - began, 3)


def test_looks_in_an_upload_begin_early_and_become_rare(looks, clock):
    looks.on_posting(is_large=True, is_followed=True)
    assert [pause(looks, clock) for _ in range(7)] == [0.06, 0.06, 0.12, 0.24, 0.48, 0.5, 0.5]


def test_a_sender_that_has_run_dry_soon_hears_of_its_answers(looks, clock):
    looks.on_posting(is_large=True, is_followed=True)
    clock.now += 5
    looks.wait()
    looks.on_posting(is_large=True, is_followed=False)
    assert pause(looks, clock) == 0.1


def test_the_look_after_an_upload_leaves_the_agent_time_to_catch_up(looks, clock):
    looks.on_posting(is_large=True, is_followed=False)
    looks.wait()
    looks.on_posted(is_large=True)
    assert pause(looks, clock) == 0.015


@pytest.mark.parametrize(("gap", "expected"), [(0.1, 0.5), (2, 0.06)])
def test_only_a_long_gap_begins_a_new_upload(looks, clock, gap, expected):
    looks.on_posting(is_large=True, is_followed=True)
    clock.now += 5
    looks.wait()
    looks.on_posted(is_large=True)
    looks.wait()
    clock.now += gap
    looks.on_posting(is_large=True, is_followed=True)
    assert pause(looks, clock) == expected
