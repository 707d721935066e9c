"""The panel, the merging of ranks' output, and the naming of stalls."""

import base64
import math
import re
from xml.etree import ElementTree

import pytest

from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.train.core.messages import FitStarted, Progress, Status, Wait
from glue_ray_magics.train.driver import stalls
from glue_ray_magics.train.driver.panel import Panel
from glue_ray_magics.train.driver.screen import RankOutput, Screen
from glue_ray_magics.train.errors import StallError

pytestmark = pytest.mark.no_ray


def panel_with(values, name="loss", epochs=10):
    panel = Panel(FitStarted("net", 0, epochs, 20, True), workers=["training", "waiting"])
    for n, value in enumerate(values):
        panel.end_epoch(Progress(n, 20, 2000, 4.0, {name: value}), now=4.0 * n)
    return panel


def charts(panel):
    return [base64.b64decode(found) for found in re.findall(r'base64,([^"]+)', panel.html())]


def test_the_panel_in_the_middle_of_an_epoch():
    panel = panel_with([3.0, 1.0])
    panel.advance(Progress(2, 10, 1000, 5.0, {"loss": 0.5}))
    assert panel.text().splitlines() == [
        "Epoch 3/10 - step 10/20 - 200 samples/s - 45 s left - loss: 0.5",
        "loss by epoch: █▁",
        "rank 0: training",
        "rank 1: waiting",
    ]
    assert "width:25.0%" in panel.html()


def test_the_time_left_leaves_out_tracing_and_counts_the_time_between_epochs():
    panel = panel_with([])
    panel.advance(Progress(0, 1, 100, 24.0, {}))
    assert " left" not in panel.line()
    panel.advance(Progress(0, 11, 1100, 25.0, {}))
    assert " 19 s left" in panel.line()
    panel.end_epoch(Progress(0, 20, 2000, 25.9, {}), now=100.0)
    assert " 18 s left" in panel.line()
    panel.end_epoch(Progress(1, 20, 2000, 2.0, {}), now=105.0)
    assert " 40 s left" in panel.line()


@pytest.mark.parametrize("values", [[], [1.0], [2.0, 2.0], [math.nan], [1.0, math.inf, 0.0]])
def test_odd_curves_are_drawn(values):
    panel = panel_with(values)
    assert len(charts(panel)) == any(map(math.isfinite, values))
    assert not any(re.search(b"nan|inf", chart) for chart in charts(panel))
    assert panel.text().startswith(f"Epoch {max(1, len(values))}/10")


def test_a_long_fit_keeps_the_panel_small():
    assert len(panel_with([1 / n for n in range(1, 5001)], epochs=5000).html()) < 8000


def test_a_metrics_name_stays_text():
    panel = panel_with([1.0, 2.0], name='<script>"&')
    assert "<script" not in panel.html()
    assert '<script>"&' in ElementTree.fromstring(charts(panel)[0]).itertext()


def test_a_script_gets_a_line_for_each_epoch(capsys):
    screen, panel = Screen(), panel_with([3.0])
    screen.draw(panel)
    screen.draw(panel)
    assert capsys.readouterr().out == panel.line() + "\n"


def test_lines_are_compared_whichever_rank_is_ahead(capsys):
    output = RankOutput(Screen(), "stdout", 3)
    for rank, text in [(1, "same\nother\n"), (2, "same\nother\nbar 1\rbar 2"), (0, "sa")]:
        output.add(rank, text)
    output.release()
    output.add(0, "me\nmine\nunended")
    output.release(everything=True)
    assert capsys.readouterr().out == "same\nmine\nunended\n[ranks 1, 2] other\n[rank 2] bar 2\n"


def watch_at(seconds, *statuses, finished=()):
    watch = stalls.StallWatch(len(statuses), timeout=600, now=0)
    for now in (0, seconds):
        for rank, status in enumerate(statuses):
            if status is not None:
                watch.hear(rank, status, now)
    for rank in finished:
        watch.finish(rank, 0)
    return watch


IN_STEP = Status(5, "training", Wait.STEP, "line 2: model.fit(x)")
ASLEEP = Status(4, "training", None, "line 9: sleep(1e9)")


def test_a_stall_is_named_once_and_ends_the_cell_at_the_timeout():
    assert watch_at(9, IN_STEP, ASLEEP).check(9) is None
    watch = watch_at(11, IN_STEP, ASLEEP)
    assert watch.check(11).startswith("Rank 1 is stalled at line 9: sleep(1e9); rank 0 waits")
    assert watch.check(12) is None
    with pytest.raises(StallError, match="Gave up after 600 s"):
        watch_at(601, IN_STEP, ASLEEP).check(601)


def test_a_frozen_worker_is_named():
    assert watch_at(11, IN_STEP, None).check(11).startswith("Rank 1 does not answer")


@pytest.mark.parametrize("statuses", [(IN_STEP, IN_STEP), (ASLEEP, ASLEEP)])
def test_ranks_that_are_all_busy_may_take_any_time(statuses):
    assert watch_at(9999, *statuses).check(9999) is None


def test_a_rank_that_nothing_waits_for_is_named_but_not_stopped():
    assert "line 9" in watch_at(9999, IN_STEP, ASLEEP, finished=[0]).check(9999)


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv(stalls.TIMEOUT_VARIABLE, text)
    with pytest.raises(SettingError, match=text):
        stalls.stall_timeout()


@pytest.mark.parametrize(
    ("seconds", "shares", "advice"),
    [
        ((1, 1, 10), "input 10%, compute 80%, exchange 10%", None),
        ((7, 1, 10), "input 70%, compute 20%, exchange 10%", "Input takes most"),
        ((0, 6, 10), "input 0%, compute 40%, exchange 60%", "a larger batch_size"),
        ((0, 0.6, 1), "input 0%, compute 40%, exchange 60%", None),
    ],
)
def test_the_panel_divides_the_time_and_advises_only_where_that_would_pay(seconds, shares, advice):
    panel = panel_with([])
    panel.epochs = [Progress(0, 20, 2000, 4.0, {}, *seconds)]
    panel.current = Progress(0, 19, 1900, 4.0, {}, 1, 0, 1)  # The epoch's end has overtaken it.
    line, *more = panel.text().splitlines()[3:]
    assert line == f"Time: {shares}"
    assert [advice in each for each in more] == [True] * bool(advice)
