"""The order in which an embedded session's folder goes."""

import fcntl

import pytest

from glue_ray_magics.cluster.embedded.leftovers import clear_away
from glue_ray_magics.common.local_sessions import FOLDER_PREFIX, LOCK_FILE, Record

pytestmark = pytest.mark.no_ray


def test_a_session_counts_as_running_until_its_reaper_has_cleared_it_away(tmp_path):
    folder, outside = tmp_path / f"{FOLDER_PREFIX}key", tmp_path / "data"
    for each in (folder / "ray", outside):
        each.mkdir(parents=True)
        (each / "file").touch()
    (folder / "link").symlink_to(outside)
    record = Record("key", str(folder), 0)
    with (folder / LOCK_FILE).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        clear_away(record, spare=set(), leave_lock=True)
        assert [each.name for each in folder.iterdir()] == [LOCK_FILE]
        assert record.is_running()
        clear_away(record, spare=set())
    assert not folder.exists()
    assert (outside / "file").exists()
