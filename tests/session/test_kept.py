"""The notes of kept sessions, beside a place that is slow, refuses or is not the one asked."""

import json
import threading
import time
from types import SimpleNamespace

import pytest

from glue_ray_magics.common.local_sessions import records_folder
from glue_ray_magics.link.errors import ClusterError, NoSessionError
from glue_ray_magics.link.spec import SessionInfo
from glue_ray_magics.notebook.other_sessions import beside_a_new_session
from glue_ray_magics.notebook.status_card import status_card
from glue_ray_magics.session import kept
from glue_ray_magics.session.backend import SessionSummary

pytestmark = pytest.mark.no_ray

URL = "http://head:8265"


@pytest.fixture(autouse=True)
def _one_note(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    kept.remember(kept.KeptSession("night", URL, URL, time.time() + 600))


def place(list_sessions, name=URL):
    return SimpleNamespace(place=name, list_sessions=list_sessions)


def test_a_start_does_not_wait_for_a_place_that_hangs_or_fail_with_one_that_refuses():
    def refuse():
        raise ClusterError("no")

    answering = threading.Event()
    for listing in (refuse, lambda: answering.wait() and refuse()):
        (notice,) = beside_a_new_session(place(listing))
        assert "night may still be running" in notice
    answering.set()


def test_with_no_note_a_start_asks_nothing():
    assert beside_a_new_session(place(pytest.fail, "elsewhere")) == []


def test_no_id_means_the_only_kept_session_and_never_one_of_two():
    backend = place(lambda: [SessionSummary(each, "READY", 0) for each in ("day", "night")])
    assert kept.only_session(backend, "%reconnect", kept_only=True) == "night"
    kept.remember(kept.KeptSession("day", URL, URL, time.time() + 600))
    with pytest.raises(NoSessionError, match=r"Kept on \S+: day, night"):
        kept.only_session(backend, "%reconnect", kept_only=True)


def test_a_session_kept_elsewhere_is_named_with_its_cluster_until_its_timeout():
    kept.remember(kept.KeptSession("old", "AWS Glue (us-east-1)", "glue", time.time() - 1))
    with pytest.raises(NoSessionError, match=f"night was kept .* %cluster {URL}$") as refusal:
        kept.only_session(place(list, "this machine"), "%reconnect", kept_only=True)
    assert "Glue" not in str(refusal.value)


def test_a_version_1_note_opens_and_damaged_or_later_ones_are_passed_over():
    note = {"version": 1, "session_id": "a", "place": URL, "cluster": URL, "until": 1.0}
    texts = (json.dumps(note), json.dumps({**note, "version": 2}), "[1]", '{"vers', "\udcff")
    for index, text in enumerate(texts):
        (records_folder() / "kept" / f"{index}.json").write_text(text, errors="surrogateescape")
    assert kept.noted_at(URL) == ["a", "night"]


def test_tags_that_a_place_holds_in_clear_are_masked_and_its_own_rows_are_shown():
    tags = {"db_password": "hunter2"}
    assert SessionSummary("a", "READY", 0, tags).tags == {"db_password": "****"}
    card = status_card(SessionInfo("a", URL), {"tags": tags, "details": {"Pods": "2 running"}})
    for shown in card.values():
        assert "db_password=****" in shown
        assert "2 running" in shown
