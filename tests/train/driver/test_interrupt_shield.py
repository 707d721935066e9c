"""When an interrupt that comes at a bad moment takes effect. The signals are real."""

import signal

import pytest

from glue_ray_magics.train.driver.interrupt_shield import InterruptShield

pytestmark = pytest.mark.no_ray


@pytest.fixture
def seen():
    seen = []

    def handler(number, frame):
        seen.append("stop")

    before = signal.signal(signal.SIGINT, handler)
    yield seen
    assert signal.signal(signal.SIGINT, before) is handler


def test_one_interrupt_waits_for_the_end_and_a_second_does_not(seen):
    shield = InterruptShield()
    for count in (0, 1, 2):
        with shield.raised():
            for _ in range(count):
                signal.raise_signal(signal.SIGINT)
            seen.append(count)
    assert seen == [0, 1, "stop", "stop", 2]


def test_a_prompt_is_stopped_by_an_interrupt_from_before_it_or_during_it(seen):
    shield = InterruptShield()
    with shield.raised():
        signal.raise_signal(signal.SIGINT)
        with shield.lowered():
            seen.append("prompt")
            signal.raise_signal(signal.SIGINT)
            seen.append("answer")
    assert seen == ["stop", "prompt", "stop", "answer"]
