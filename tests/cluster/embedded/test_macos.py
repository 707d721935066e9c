"""What macOS does otherwise, by its manuals and psutil's source, brought about on this system."""

import os
import subprocess
import sys

import psutil
import pytest

from glue_ray_magics.common.local_sessions import FOLDER_PREFIX, MARKER

pytestmark = pytest.mark.no_ray

CLEAR_AWAY = """
import os, subprocess, psutil
from glue_ray_magics.cluster.embedded.leftovers import clear_away
from glue_ray_magics.common.local_sessions import MARKER, Record

def environ(process):
    {answer}

psutil.Process.environ = environ
# An orphan, since macOS has no subreaper.
subprocess.run("sleep 600 >/dev/null 2>&1 & echo $!", shell=True)
clear_away(Record("key", os.environ[MARKER], 0), spare={{os.getpid()}})
"""
RAISE_LIMIT = """
import resource
from glue_ray_magics.cluster.embedded.machine import raise_open_file_limit

def setrlimit(kind, limits):
    if limits[0] > 10_240:
        raise ValueError("current limit exceeds maximum limit")
    print(limits[0])

resource.getrlimit = lambda kind: (256, resource.RLIM_INFINITY)
resource.setrlimit = setrlimit
raise_open_file_limit()
"""


def output_of(program, **options):
    return subprocess.check_output([sys.executable, "-c", program], timeout=60, **options)


@pytest.mark.parametrize("answer", ["return {}", "raise SystemError", "raise OSError(0, '')"])
def test_a_session_is_cleared_away_without_reading_environments(tmp_path, answer):
    folder = tmp_path / f"{FOLDER_PREFIX}key"
    folder.mkdir()
    variables = {**os.environ, MARKER: str(folder)}
    orphan = output_of(CLEAR_AWAY.format(answer=answer), env=variables, start_new_session=True)
    try:
        status = psutil.Process(int(orphan)).status()
    except psutil.NoSuchProcess:
        status = psutil.STATUS_DEAD
    assert status in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)
    assert not folder.exists()


def test_the_limit_on_open_files_rises_as_far_as_macos_lets_it():
    assert int(output_of(RAISE_LIMIT)) == 10_240
