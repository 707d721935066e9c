"""Keeping a session, taking it over, and the `glue-ray` command."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.support.notebook import kernel_environment

WAITS_FOR_A_FILE = """
import os, time
from IPython.display import Image, display
print('seen', flush=True)
while not os.path.exists('first'): time.sleep(0.05)
print('missed'); display(Image(data=b'picture', format='png'))
while not os.path.exists('second'): time.sleep(0.05)
raise KeyError('followed')
"""


def glue_ray(traces, *arguments):
    command = ["glue-ray", *arguments, "--json"]
    environment = kernel_environment(traces.variables)
    outcome = subprocess.run(command, env=environment, capture_output=True, timeout=120)
    return outcome.returncode, json.loads(outcome.stdout)


def test_a_kept_session_outlives_notebooks_until_it_is_stopped(open_notebook, traces, tmp_path):
    first = open_notebook()
    first.run("%session_id_prefix night/run\nkept = sum([7])")
    first.run("%keep_session")
    assert "in 12 h" in first.run("%status").text
    cell = first.start(WAITS_FOR_A_FILE)
    first.wait_for(lambda: cell.stdout)
    time.sleep(1)
    os.kill(first.pid, signal.SIGKILL)
    (tmp_path / "first").touch()

    second = open_notebook()
    assert "no session 'other'" in second.fail("%reconnect other").evalue
    back = second.start("%reconnect night/")
    second.wait_for(lambda: back.displays, result=back)
    assert not back.idle
    (tmp_path / "second").touch()
    assert second.finish(back).ename == "KeyError"
    assert back.stdout.splitlines()[1:] == ["seen", "missed"]
    assert "image/png" in back.displays[0]
    assert len(back.of_type("error")) == 1

    third = open_notebook()
    assert third.run("%reconnect night\nkept").value == "7"
    assert "took over" in second.fail("kept").evalue
    third.close()

    status, (listed,) = glue_ray(traces, "sessions")
    assert (status, listed["state"]) == (0, "READY")
    assert "is ready" in glue_ray(traces, "logs", "night")[1]["logs"]
    assert glue_ray(traces, "stop", "night")[0] == 0
    traces.assert_gone()
    status, refusal = glue_ray(traces, "stop", "night")
    assert status == 1
    assert "has ended because it was stopped" in refusal["error"]["message"]


@pytest.mark.no_ray
def test_doctor_passes_here_and_names_a_cluster_that_is_not_there(traces):
    status, findings = glue_ray(traces, "doctor")
    assert (status, findings[0]["check"]) == (0, "Ray")
    status, refusal = glue_ray(traces, "doctor", "--cluster", "ray://head:10001")
    assert status == 1
    assert "http://head:8265" in refusal["error"]["message"]


@pytest.mark.in_memory
def test_a_kept_cell_outlasts_a_shutdown_and_asks_its_question_again(open_notebook, traces):
    first = open_notebook()
    first.run("%session_id_prefix kept\n%keep_session\nresults = list(range(3))")
    code = (
        "import time\npanel = display('early', display_id=True)\ntime.sleep(4)\n"
        "panel.update('late')\nresults.append(input('More? '))"
    )
    cell = first.start(code, allow_stdin=True)
    first.wait_for(lambda: cell.displays)
    time.sleep(0.5)
    first.close()

    second = open_notebook()
    back = second.start("%reconnect kept", allow_stdin=True)
    assert second.client.get_stdin_msg(timeout=60)["content"]["prompt"] == "More? "
    second.wait_for(lambda: back.displays == [{"text/plain": "'late'"}], result=back)
    assert len(back.of_type("display_data")) == 1
    time.sleep(0.5)
    os.kill(second.pid, signal.SIGKILL)

    third = open_notebook()
    third.run("results = []")
    back = third.start("%reconnect kept", allow_stdin=True)
    third.client.get_stdin_msg(timeout=60)
    third.client.input("yes")
    assert third.finish(back).ok
    assert third.evaluate("results") == [0, 1, 2, "yes"]

    cell = third.start("print('sleeping', flush=True); time.sleep(500)")
    third.wait_for(lambda: cell.stdout)
    third.interrupt()
    assert third.finish(cell).ename == "KeyboardInterrupt"
    third.run("%stop_session")
