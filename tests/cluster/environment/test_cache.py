import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from glue_ray_magics.cluster.environment import cache, installer
from glue_ray_magics.link.errors import PackageError
from tests.cluster.environment.conftest import added_by

pytestmark = pytest.mark.no_ray


def installers_of(machine):
    """Processes whose command line names this test's folder."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(str(machine.folder) in word for word in process.cmdline()):
                found.append(process)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_two_sessions_at_once_install_once(machine):
    machine.index.add("kit", "1.0")
    machine.index.answering.clear()
    with ThreadPoolExecutor(2) as pool:
        builds = [pool.submit(machine.build, "kit") for _ in range(2)]
        wait_until(lambda: any("Waiting for another" in line for line in machine.reports))
        machine.index.answering.set()
    assert [machine.version(each.result(), "kit") for each in builds] == ["1.0", "1.0"]
    assert machine.reports.count("Installing kit") == 1
    assert len(machine.cached_sets()) == 1


def test_a_cancelled_install_leaves_nothing(machine, either_installer):
    machine.index.add("kit", "1.0")
    machine.index.answering.clear()
    with pytest.raises(PackageError, match="cancelled"):
        machine.build("kit", cancelled=machine.index.asked)
    assert machine.cached_sets() == []
    assert installers_of(machine) == []


def test_a_stalled_install_times_out(machine):
    machine.index.answering.clear()
    with pytest.raises(PackageError, match=r"stopped after 0\.5 seconds, at: Installing kit"):
        machine.build("kit", timeout=0.5)
    assert machine.cached_sets() == []


def test_a_killed_builder_takes_its_installer_along_and_is_cleaned_up_after(machine):
    machine.index.add("kit", "1.0")
    machine.index.answering.clear()
    code = """if True:
        import pathlib, threading
        from glue_ray_magics.cluster.environment import build_environment
        build_environment(
            ["kit"], layer=pathlib.Path("l"), variables={}, report=len, cancelled=threading.Event()
        )
    """
    variables = {**os.environ, **machine.variables}
    with subprocess.Popen([sys.executable, "-c", code], env=variables) as builder:
        assert machine.index.asked.wait(30)
        assert installers_of(machine)
        builder.send_signal(signal.SIGKILL)
    wait_until(lambda: not installers_of(machine))
    assert any("unfinished" in name for name in machine.cached_sets())

    machine.index.answering.set()
    built = machine.build("kit")
    assert machine.cached_sets() == [built.site_paths[1].parents[2].name]


def test_a_waiting_session_can_be_cancelled(machine):
    machine.index.add("kit", "1.0")
    machine.index.answering.clear()
    cancelled = threading.Event()
    cancelled.set()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(machine.build, "kit")
        assert machine.index.asked.wait(30)
        with pytest.raises(PackageError, match="cancelled"):
            machine.build("kit", cancelled=cancelled)
        machine.index.answering.set()
    assert added_by(first.result()) == ["kit-1.0"]


def test_the_cache_is_bounded_but_keeps_what_is_in_use(machine, monkeypatch):
    monkeypatch.setattr(cache, "MOST_SETS", 2)
    built = {}
    for name in ("running", "oldest", "reused", "newest"):
        machine.index.add(name, "1.0")
    for name in ("running", "reused", "oldest", "reused", "newest"):
        built[name] = machine.build(name)
        if name != "running":
            shutil.rmtree(built[name].python.parent.parent)
    kept = {name for name, each in built.items() if each.site_paths[1].exists()}
    assert kept == {"running", "reused", "newest"}


def test_a_damaged_set_is_built_again(machine):
    machine.index.add("kit", "1.0")
    shutil.rmtree(machine.build("kit").site_paths[1])
    assert machine.version(machine.build("kit"), "kit") == "1.0"


def test_a_home_that_cannot_be_written_still_installs(machine):
    (machine.folder / "home/.cache").write_text("a file, which not even root can write below")
    machine.index.add("kit", "1.0")
    built = machine.build("kit")
    assert machine.version(built, "kit") == "1.0"
    assert built.site_paths[1].is_relative_to(built.python.parent.parent)
    assert "Set GLUE_RAY_CACHE_DIR" in built.notes[0]


def test_a_full_disk_is_named_and_leaves_nothing(machine, monkeypatch):
    def write(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(installer, "_write_stand_in", write)
    with pytest.raises(PackageError, match=r"disk is full.*GLUE_RAY_CACHE_DIR"):
        machine.build("kit")
    assert machine.cached_sets() == []
