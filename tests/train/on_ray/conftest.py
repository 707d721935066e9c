"""A two-node Ray cluster, and an IPython shell with `%%distributed` on it."""

import contextlib
import io
import os
import pickle
import signal
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.train.quiet_ray import quiet_ray_environment


@contextlib.contextmanager
def two_nodes(folder):
    with pytest.MonkeyPatch.context() as patch:
        own = {"GLUE_RAY_NODE_THREADS": "1", "GLUE_RAY_NODE_LIMIT": "2"}
        for name, value in {**quiet_ray_environment(folder), **own}.items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                add_node(cluster)
            ray.init(address=cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def add_node(cluster, **options):
    defaults = {"num_cpus": 2, "object_store_memory": 200 * 2**20, "include_dashboard": False}
    return cluster.add_node(**{**defaults, **options})


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("home")) as cluster:
        yield cluster


@dataclass
class Outcome:
    value: object
    error: BaseException | None
    out: str
    err: str


class Shell:
    def __init__(self, ipython):
        self._ipython = ipython
        self.names = ipython.user_ns

    def __getitem__(self, name):
        return self.names[name]

    def attempt(self, code):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            result = self._ipython.run_cell(textwrap.dedent(code).strip(), store_history=True)
        error = result.error_before_exec or result.error_in_exec
        return Outcome(result.result, error, out.getvalue(), err.getvalue())

    def run(self, code):
        outcome = self.attempt(code)
        assert outcome.error is None, outcome.out + outcome.err
        return outcome

    def on_ranks(self, expression, options=""):
        """Each rank's value of an expression, read through the files that they write."""
        with tempfile.TemporaryDirectory() as folder:
            self.run(
                f"%%distributed {options}\nimport pickle\n"
                f"with open(f'{folder}/{{rank}}', 'wb') as _file:\n"
                f"    pickle.dump({expression}, _file)"
            )
            paths = [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
            return [pickle.loads(Path(path).read_bytes()) for path in paths]


@pytest.fixture(scope="package")
def warm_shell(cluster):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from glue_ray_magics.cluster.kernel import distributed_magic

    main = sys.modules["__main__"]
    config = Config({"HistoryManager": {"enabled": False}})
    ipython = InteractiveShell.instance(config=config, colors="nocolor")
    distributed_magic.register(ipython, 2)
    shell = Shell(ipython)
    shell.run("import os, time, numpy as np, pandas as pd, ray, tensorflow as tf")
    yield shell
    InteractiveShell.clear_instance()
    sys.modules["__main__"] = main


@pytest.fixture
def shell(warm_shell, tmp_path, monkeypatch):
    """The warm shell in a folder of its own, with 64 rows `x` and `y`."""
    monkeypatch.chdir(tmp_path)
    warm_shell.run("""
        from tensorflow import keras
        x = np.random.default_rng(0).normal(size=(64, 4))
        y = x @ [1, -2, 3, 0.5]
    """)
    return warm_shell


@pytest.fixture(params=["keras2", "keras3"])
def either_keras(request, shell):
    """The shell, with `keras` as each version in turn."""
    if request.param == "keras3":
        shell.run("import keras")
    return shell


@pytest.fixture
def interrupt():
    # A shell makes the commands that it runs in the background ignore the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, before)
