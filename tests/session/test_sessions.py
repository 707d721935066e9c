"""The state table, saved records, and finding a session by its id."""

import json
from types import SimpleNamespace

import pytest

from glue_ray_magics.cluster.embedded.leftovers import ENDED_SESSIONS_KEPT, sweep
from glue_ray_magics.common.local_sessions import Record, load_records, records_folder
from glue_ray_magics.link.errors import NoSessionError
from glue_ray_magics.session.backend import SessionSummary
from glue_ray_magics.session.session import find_session
from glue_ray_magics.session.states import TRANSITIONS, Event, State, move

pytestmark = pytest.mark.no_ray


def test_every_state_can_be_reached_and_an_illegal_move_is_named():
    reached = {state for moves in TRANSITIONS.values() for state in moves.values()}
    assert reached | {State.NEW} == set(State) == set(TRANSITIONS)
    with pytest.raises(RuntimeError, match="STOPPED cannot take the event START"):
        move(State.STOPPED, Event.START)


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return records_folder()


def test_a_version_1_record_opens_and_unreadable_ones_are_passed_over(records):
    fields = {
        "key": "a",
        "folder": "/tmp/glue-ray-a",
        "created": 5.0,
        "session_id": "trial-1",
        "state": "STOPPED",
        "reason": "it was stopped",
        "tags": {"team": "x"},
    }
    saved = {"a": json.dumps({"version": 1, **fields}), "b": '{"version": 2}', "c": '{"vers'}
    for key, text in saved.items():
        (records / key).mkdir()
        (records / key / "record.json").write_text(text)
    assert load_records() == [Record(**fields)]


def test_a_sweep_clears_dead_sessions_and_bounds_the_logs(records, tmp_path):
    abandoned, foreign = tmp_path / "glue-ray-dead", tmp_path / "precious"
    for number, folder in enumerate([tmp_path / "glue-ray-gone"] * 30 + [abandoned, foreign]):
        Record(f"key{number}", str(folder), number).save()
    abandoned.mkdir()
    foreign.mkdir()
    sweep()
    assert (abandoned.exists(), foreign.exists()) == (False, True)
    assert [each.created for each in load_records()] == list(range(32))[-ENDED_SESSIONS_KEPT:]
    assert {each.state for each in load_records()} == {"FAILED"}


SESSIONS = [
    SessionSummary("ab", "READY", 0),
    SessionSummary("abc", "READY", 0),
    SessionSummary("abcd-old", "STOPPED", 0, ended=True, reason="it was idle"),
]
BACKEND = SimpleNamespace(place="somewhere", list_sessions=lambda: SESSIONS)


def test_an_exact_id_wins_and_ended_sessions_count_only_for_logs():
    assert find_session(BACKEND, "ab", running=True) == "ab"
    assert find_session(BACKEND, "abcd", running=False) == "abcd-old"


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("", "empty"),
        ("a", "could be ab or abc. "),
        ("abcd", "ended because it was idle"),
        ("z", "on somewhere"),
    ],
)
def test_an_id_that_does_not_name_one_running_session(wanted, message):
    with pytest.raises(NoSessionError, match=message):
        find_session(BACKEND, wanted, running=True)
