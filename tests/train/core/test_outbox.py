"""What a worker does when the session never answers."""

import threading

import pytest

from glue_ray_magics.train.core.messages import LoopKept
from glue_ray_magics.train.core.rank import Rank

pytestmark = pytest.mark.no_ray


def test_a_stop_ends_the_wait_for_a_receipt_that_an_interrupt_has_lost():
    rank = Rank(0, [])
    for cell in (1, 2):
        rank.start_cell(cell)
        kept = LoopKept({}, (), "the end of epoch 1")
        waiting = threading.Thread(target=rank.outbox.hand_over, args=[kept], daemon=True)
        waiting.start()
        assert [question.event for question in rank.outbox.poll({}, 30)] == [kept]
        waiting.join(0.2)
        assert waiting.is_alive()
        rank.outbox.give_up_receipts()
        waiting.join(30)
        assert not waiting.is_alive()
