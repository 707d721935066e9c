"""The signals that editors, hubs and schedulers send to a notebook kernel."""

import contextlib
import os
import signal

import psutil
import pytest

from tests.support.notebook import wait_until

pytestmark = pytest.mark.in_memory

SLEEP = "import time; print('asleep', flush=True); time.sleep(600)"
TERMINATE_CHILDREN = """%%local
import multiprocessing, time
def terminated(after):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    child.start()
    time.sleep(after)
    child.terminate()
    child.join()
    return child.exitcode
terminated(0), terminated(0.5)
"""


def signal_the_tree(notebook, number):
    """As VS Code does."""
    kernel = psutil.Process(notebook.pid)
    for process in [*kernel.children(recursive=True), kernel]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def asleep(notebook):
    cell = notebook.start(SLEEP)
    notebook.wait_for(lambda: cell.stdout)
    return cell


def test_sigint_to_every_descendant_only_interrupts_the_cell(open_notebook, traces):
    notebook = open_notebook()
    notebook.run("kept = sum([5])")
    cell = asleep(notebook)
    assert not set(traces.processes()) & set(psutil.Process(notebook.pid).children(recursive=True))
    signal_the_tree(notebook, signal.SIGINT)
    assert notebook.finish(cell).ename == "KeyboardInterrupt"
    assert notebook.run("kept").value == "5"


def test_sigterm_stops_the_session_but_not_one_sent_to_a_forked_child(open_notebook, traces):
    notebook = open_notebook()
    notebook.run("kept = sum([5])")
    assert notebook.run(TERMINATE_CHILDREN).value == "(-15, -15)"
    assert notebook.run("kept").value == "5"
    asleep(notebook)
    notebook.start("print('a queued cell must start no other session')")
    os.kill(notebook.pid, signal.SIGTERM)
    wait_until(lambda: not notebook.manager.is_alive())
    traces.assert_gone()
    assert [record["reason"] for record in traces.records()] == ["it was stopped"]


@pytest.mark.full
def test_a_kept_session_and_its_cell_outlast_sigterm_to_every_descendant(open_notebook, tmp_path):
    notebook = open_notebook()
    session_id = notebook.run("%keep_session\nimport os, time\n%session_id").stdout.split()[-1]
    cell = notebook.start(
        "print('waiting', flush=True)\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\n"
        "ended = 'well'"
    )
    notebook.wait_for(lambda: cell.stdout)
    signal_the_tree(notebook, signal.SIGTERM)
    wait_until(lambda: not notebook.manager.is_alive())
    (tmp_path / "go").touch()
    second = open_notebook()
    second.run(f"%reconnect {session_id}")
    assert second.run("ended").value == "'well'"
    second.run("%stop_session")
