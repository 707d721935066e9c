"""However a session ends, and whenever, nothing of it stays."""

import os
import random
import signal
import time

import pytest

from tests.backends.jobs.cells import glue_ray
from tests.backends.kubernetes.places import REAL
from tests.support.notebook import Notebook, wait_until

# These bound how long a cluster outlives a notebook that is gone.
_IMPATIENT = {"GLUE_RAY_IDLE_TIMEOUT": "0.2", "GLUE_RAY_START_TIMEOUT": "10" if REAL else "1.5"}


def stop(notebook, namespace, cell):
    if not cell.idle:
        notebook.interrupt()
        notebook.finish(cell)
    notebook.execute("%stop_session")


def stop_from_a_shell(notebook, namespace, cell):
    (listed,) = glue_ray(namespace.variables, "sessions")
    assert "error" not in glue_ray(namespace.variables, "stop", listed["session_id"])


def delete_the_ray_job(notebook, namespace, cell):
    namespace.objects.delete("rayjobs", namespace.ray_jobs()[0]["metadata"]["name"])


def shut_down(notebook, namespace, cell):
    notebook.manager.shutdown_kernel()


def terminate(notebook, namespace, cell):
    os.kill(notebook.pid, signal.SIGTERM)


def lose_the_machine(notebook, namespace, cell):
    os.kill(notebook.pid, signal.SIGKILL)


def fail_to_install(notebook, namespace, cell):
    assert notebook.finish(cell).ename == "PackageError"


_WAYS = (stop, shut_down, lose_the_machine, terminate, stop_from_a_shell, fail_to_install)
_WAYS += (delete_the_ray_job,)
_IN_CI = (0, 1, 3)


def _case(seed):
    chance = random.Random(seed)
    way = _WAYS[seed % len(_WAYS)]
    # From the create call until about when the session is ready, or once it is.
    delay = chance.uniform(0, 1) ** 2 * 20 if seed < 2 * len(_WAYS) else None
    mark = pytest.mark.full if seed in _IN_CI else pytest.mark.soak
    when = "when ready" if delay is None else f"after {delay:.1f} s"
    return pytest.param(way, delay, marks=mark, id=f"{seed}: {way.__name__} {when}")


@pytest.mark.parametrize(("way", "delay"), [_case(seed) for seed in range(20)])
def test_nothing_is_left(namespace, tmp_path, way, delay):
    variables = {**namespace.variables, **_IMPATIENT, "GLUE_RAY_NUMBER_OF_WORKERS": "1"}
    if way is fail_to_install:
        variables["GLUE_RAY_ADDITIONAL_PYTHON_MODULES"] = "numpy<0"
    if way is not lose_the_machine:
        # So that no timeout can do what the ending should.
        variables["GLUE_RAY_IDLE_TIMEOUT"] = "30"
    with Notebook(tmp_path, variables) as notebook:
        cell = notebook.start("1")
        wait_until(namespace.ray_jobs, 60, "the RayJob")
        if delay is None:
            notebook.finish(cell)
        else:
            time.sleep(delay)
        way(notebook, namespace, cell)
        namespace.assert_clean(400 if way is lose_the_machine else 100)
        # Only a cluster that ended by itself leaves its record.
        assert len(namespace.ray_jobs()) == (way is lose_the_machine)
