"""An embedded session at the limits of the system, and of its own settings."""

import contextlib
import json
import time

import pytest

from glue_ray_magics.settings.argument_limits import MAX_ARGUMENT_BYTES
from tests.cluster.environment.index import Index

AS_ON_MACOS = """%%local
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
"""
ON_A_WORKER = """
import os, resource
@ray.remote
def look():
    return len(os.environ["large"]), resource.getrlimit(resource.RLIMIT_NOFILE)[0]
"""


@pytest.mark.full
def test_three_nodes_with_few_open_files_and_the_largest_argument(open_notebook):
    notebook = open_notebook()
    notebook.run(AS_ON_MACOS)
    large = json.dumps({"number_of_workers": 3, "--large": "x" * MAX_ARGUMENT_BYTES})
    notebook.run(f"%%configure\n{large}")
    size, open_files = notebook.evaluate("ray.get(look.remote())", ON_A_WORKER)
    assert size == MAX_ARGUMENT_BYTES
    assert open_files >= 1024
    assert notebook.evaluate("len({node['RayletSocketName'] for node in ray.nodes()})") == 3


@pytest.mark.full
def test_a_hundred_workers_under_the_lowest_hard_limit_are_one_node_and_a_note(open_notebook):
    notebook = open_notebook()
    notebook.run("%%local\nimport resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))")
    started = notebook.run("%number_of_workers 100\nlen(ray.nodes())")
    assert started.value == "1"
    assert "%number_of_workers is 100, but this machine (128 open files" in started.text
    assert "Traceback" not in started.text


@pytest.mark.full
def test_a_start_that_fails_gives_its_cause_and_no_traceback(open_notebook):
    notebook = open_notebook()
    late = notebook.fail("%start_timeout 0.001\nprint(1)").evalue
    assert "within the %start_timeout of 0.001 minutes" in late
    broken = notebook.fail(
        "%start_timeout 5\n%env RAY_ROTATION_MAX_BYTES=broken\n%status\nprint(1)"
    )
    cause, advice = broken.evalue.splitlines()
    assert cause.startswith("Ray could not start: ValueError: ")
    assert "%session_logs" in advice


@pytest.mark.soak
def test_a_kernel_that_never_connects_ends_the_start(open_notebook, tmp_path):
    (tmp_path / "hanging.py").write_text("import time\ndef hook(shell, spec): time.sleep(600)")
    hook = {"GLUE_RAY_KERNEL_HOOK": "hanging:hook", "PYTHONPATH": str(tmp_path)}
    late = open_notebook(env=hook).fail("%start_timeout 0.5\nprint(1)").evalue
    assert "could not connect to Ray within its %start_timeout of 0.5 minutes" in late


@pytest.mark.full
def test_an_install_does_not_count_towards_the_start_timeout(open_notebook, tmp_path):
    with contextlib.closing(Index(tmp_path)) as index:
        index.add("slow_kit", "1.0")
        index.answering.clear()
        notebook = open_notebook(env={"PIP_INDEX_URL": index.url})
        cell = notebook.start(
            "%start_timeout 0.4\n%additional_python_modules slow_kit\nimport slow_kit"
        )
        assert index.asked.wait(60)
        time.sleep(25)
        index.answering.set()
        assert notebook.finish(cell).ok, cell.text
