"""However a session ends, the user is told and nothing is left."""

import os
import signal
import time

import pytest

from tests.support.notebook import wait_until

full, in_memory = pytest.mark.full, pytest.mark.in_memory
STRAY = (
    "import os, subprocess, time\n"
    "stray = subprocess.Popen(['/bin/sleep', '600'], env={}, start_new_session=True)\n"
)
BUSY = STRAY + "ray.get(ray.remote(lambda: 1).remote())"
# The child exits even if it is interrupted, or it would go on as a second kernel.
FORK = """%%local
import os, time
if not os.fork():
    try:
        time.sleep(15)
    finally:
        os._exit(0)
"""

ENDINGS = {
    "shutdown": lambda notebook, traces: notebook.manager.shutdown_kernel(),
    "restart": lambda notebook, traces: notebook.manager.restart_kernel(),
    "notebook killed": lambda notebook, traces: os.kill(notebook.pid, signal.SIGKILL),
    "agent killed": lambda notebook, traces: traces.reaper_and_agent()[1].kill(),
}


def test_stop_session_leaves_only_logs_and_the_next_cell_starts_afresh(open_notebook, traces):
    notebook = open_notebook()
    notebook.run(BUSY)
    assert len(traces.processes()) > 5
    assert "Stopped session" in notebook.run("%stop_session").stdout
    traces.assert_gone()
    assert "it was stopped" in notebook.run("%session_logs").stdout
    assert "STOPPED" in notebook.run("%list_sessions").text
    assert notebook.fail("stray").ename == "NameError"


@pytest.mark.parametrize(
    "ending", ["notebook killed", *(pytest.param(e, marks=full) for e in ("shutdown", "restart"))]
)
def test_the_session_goes_with_its_notebook_kernel(open_notebook, traces, ending):
    notebook = open_notebook()
    # A forked child keeps every pipe and socket of the kernel's open.
    notebook.run(FORK)
    notebook.run(BUSY)
    traces.processes()
    ENDINGS[ending](notebook, traces)
    traces.assert_gone()


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_ending_during_start_up_leaves_nothing(open_notebook, traces, ending):
    notebook = open_notebook()
    notebook.start("print(1)")
    wait_until(lambda: traces.find("gcs_server"), 60)
    ENDINGS[ending](notebook, traces)
    traces.assert_gone()


def test_start_up_can_be_interrupted(open_notebook, traces):
    notebook = open_notebook()
    cell = notebook.start("print(1)")
    notebook.wait_for(lambda: "Starting Ray" in cell.text)
    notebook.interrupt()
    assert notebook.finish(cell).ename == "KeyboardInterrupt"
    assert "did not start" in cell.text
    traces.assert_gone()


@in_memory
def test_a_loss_between_cells_fails_the_next_and_the_one_after_starts_anew(open_notebook, traces):
    notebook = open_notebook()
    notebook.run(STRAY)
    traces.reaper_and_agent()[1].kill()
    traces.assert_gone()
    lost = notebook.fail("print(1)")
    assert "its agent was killed" in lost.evalue
    assert "variables are gone" in lost.evalue
    assert notebook.run("print(1)").stdout == "1\n"


@full
@pytest.mark.soak
def test_what_outlives_agent_and_notebook_is_swept_at_the_next_start(open_notebook, traces):
    notebook = open_notebook()
    notebook.run(BUSY)
    doomed = traces.processes()
    (record,) = traces.records()
    for process in traces.reaper_and_agent():
        process.kill()
    os.kill(notebook.pid, signal.SIGKILL)
    assert os.path.exists(record["folder"])
    open_notebook().run("print(1)")
    wait_until(lambda: not set(doomed) & set(traces.processes()), 10)
    wait_until(lambda: not os.path.exists(record["folder"]), 10)


@in_memory
def test_a_running_cell_is_never_idle(open_notebook, traces):
    notebook = open_notebook()
    notebook.run("%idle_timeout 0.03\nimport time; time.sleep(4)")
    traces.assert_gone(20)
    assert "%idle_timeout of 0.03 minutes" in notebook.fail("print(1)").evalue


@full
def test_the_timeout_ends_even_a_running_cell(open_notebook):
    result = open_notebook().fail("%timeout 0.2\nimport time; time.sleep(200)")
    assert "%timeout of 0.2 minutes" in result.evalue


def test_only_an_interrupt_after_the_notice_restarts_a_stuck_kernel(open_notebook, either_backend):
    notebook = open_notebook()
    notebook.run("kept = sum([1])")
    # A print goes through a thread of ipykernel's, which the sum may never let run.
    cell = notebook.start("import os; os.write(1, b'stuck\\n'); sum(range(10**15))")
    notebook.wait_for(lambda: cell.stdout)
    time.sleep(0.5)
    notebook.interrupt()
    time.sleep(0.5)
    notebook.interrupt()
    notebook.wait_for(lambda: "stuck in native code" in cell.stderr)
    assert "Restarting" not in cell.stderr
    notebook.interrupt()
    assert notebook.finish(cell).ename == "KeyboardInterrupt"
    assert "variables are gone" in cell.evalue
    assert notebook.fail("kept").ename == "NameError"
    if either_backend == "local":
        assert notebook.run("ray.get(ray.remote(lambda: 5).remote())").value == "5"

    # This one holds back even the kernel's news that it has begun.
    cell = notebook.start("sum(range(10**15))")
    time.sleep(2)
    notebook.interrupt()
    notebook.wait_for(lambda: "stuck in native code" in cell.stderr)


@in_memory
def test_an_interrupted_stop_does_not_wedge_the_notebook(open_notebook, traces):
    notebook = open_notebook()
    notebook.run("import os")
    agent = traces.reaper_and_agent()[1]
    agent.suspend()
    try:
        stop = notebook.start("%stop_session")
        time.sleep(2)
        notebook.interrupt()
        assert notebook.finish(stop).ename == "KeyboardInterrupt"
    finally:
        agent.resume()
    traces.assert_gone()
    assert "it was stopped" in notebook.fail("print(1)").evalue
    assert notebook.run("print(1)").stdout == "1\n"


def test_a_shutdown_during_a_cell_leaves_no_traceback_in_jupyters_log(open_notebook, traces, capfd):
    notebook = open_notebook()
    notebook.start("print(1)")
    wait_until(lambda: traces.find("gcs_server"), 60)
    notebook.manager.shutdown_kernel()
    assert "Traceback" not in capfd.readouterr().err
