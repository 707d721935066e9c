"""What another user of the machine can reach through a session that has trained."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.train.on_ray import kinds

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can become a second user"),
]

START = """
import numpy as np, tensorflow as tf, keras
x = np.random.default_rng(0).normal(size=(64, 4))
y = x.sum(axis=1)
"""


def listeners(traces):
    return {
        connection.laddr
        for process in traces.processes()
        for connection in process.net_connections("inet")
        if connection.status == psutil.CONN_LISTEN
    }


def read_by_a_second_user(path, addresses):
    ports = [str(address.port) for address in addresses]
    command = [sys.executable, "-m", "tests.train.second_user", path, *ports]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout.split()


def test_only_a_strategy_opens_a_way_to_private_files_and_it_says_so(
    open_notebook, traces, tmp_path
):
    private = tmp_path / "private"
    private.write_text("mine")
    private.chmod(0o600)
    notebook = open_notebook()
    notebook.run(START)
    assert notebook.run(f"%%distributed --workers 2\n{kinds.dense()}").stderr == ""
    ordinary = listeners(traces)
    assert {address.ip for address in ordinary} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert read_by_a_second_user(private, ordinary) == []

    with_strategy = "%%distributed --workers 2\nstrategy.num_replicas_in_sync"
    assert "other users of this machine can read your files" in notebook.run(with_strategy).stderr
    assert notebook.run(with_strategy).stderr == ""
    assert b"mine" in read_by_a_second_user(private, listeners(traces))
