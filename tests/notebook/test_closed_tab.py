"""Finding a session and its output again, after the page or the kernel that ran it has gone."""

import json
import subprocess

import pytest

from tests.support.notebook import kernel_environment

pytestmark = pytest.mark.in_memory

NIGHT = """
import os, time
print('epoch 1', flush=True)
panel = display('running', display_id=True)
while not os.path.exists('dawn'): time.sleep(0.05)
print('epoch 2', flush=True)
panel.update('stopped')
raise ValueError('the loss is NaN')
"""


def start_command(traces, *arguments):
    environment = kernel_environment(traces.variables)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(["glue-ray", *arguments], env=environment, text=True, **pipes)


def command(traces, *arguments):
    return start_command(traces, *arguments).communicate(timeout=60)[0]


def page(result):
    """The session's outputs under a cell, in order and in their last states."""
    shown = {}
    for index, message in enumerate(result.messages):
        content = message["content"]
        key = content.get("transient", {}).get("display_id", index)
        if content.get("name") != "stderr":
            value = content.get("data", {}).get("text/plain")
            shown[key] = (value or content.get("ename") or content["text"]).strip()
    return [each for each in shown.values() if each and not each.startswith("Reconnected")]


WHOLE_NIGHT = ["epoch 1", "'stopped'", "epoch 2", "ValueError"]


def test_a_failed_night_is_seen_from_a_terminal_another_notebook_and_a_new_kernel(
    open_notebook, traces, tmp_path
):
    first, second = open_notebook(), open_notebook()
    assert "No session is running" in second.run("%status").stdout
    assert "No session is running" in second.fail("%reconnect").evalue
    first.run("%session_id_prefix night\nsum([40, 2])")
    # Another notebook's session is not taken over by a guess.
    assert "Running on this machine: night-" in second.fail("%reconnect").evalue
    first.run("%keep_session")
    cell = first.start(NIGHT)
    first.wait_for(lambda: cell.displays)

    terminal = start_command(traces, "output", "--follow")
    assert terminal.stdout.readline() == "epoch 1\n"
    watching = second.start("%session_output")
    second.wait_for(lambda: watching.displays, result=watching)
    second.interrupt()
    assert "the cell goes on" in second.finish(watching).evalue
    watching = second.start("%session_output night")
    second.wait_for(lambda: watching.displays, result=watching)
    (tmp_path / "dawn").touch()
    assert first.finish(cell).ename == "ValueError"
    assert page(second.finish(watching)) == WHOLE_NIGHT
    with terminal:
        printed, remarks = terminal.stdout.read(), terminal.stderr.read()
    assert terminal.returncode == 1
    assert all(each in printed for each in WHOLE_NIGHT[1:])
    assert "\x1b" not in printed
    assert "Cell 2 failed" in remarks
    # Watching left the session with its notebook.
    assert "ValueError: the loss is NaN" in first.run("%status").text
    first.close()

    assert "Kept session night-" in second.run("%status").stdout
    back = second.run("%reconnect")
    assert page(back) == WHOLE_NIGHT
    assert back.messages[-1]["content"]["text"].endswith(": ValueError: the loss is NaN\n")
    assert page(second.run("%reconnect")) == WHOLE_NIGHT

    assert "sum([40, 2])" in second.run("%session_output --list").text
    earlier = second.run("%session_output --cell 1")
    assert (page(earlier), earlier.value) == (["42"], None)
    saved = json.loads(command(traces, "output", "night", "--cell", "1", "--json"))
    assert saved["outputs"][0]["content"]["data"] == {"text/plain": "42"}
    for arguments, refusal in (
        ("--cell 9", "it has cells 1 to 2"),
        ("--cell last", "needs a number"),
        ("--cell=1 --list", "not both"),
        ("--tail", "Usage"),
        ("day", "no session 'day'"),
    ):
        assert refusal in second.fail(f"%session_output {arguments}").evalue
    second.run("%stop_session")
    assert "No session is running" in second.run("%status").stdout


@pytest.mark.full
def test_a_second_session_is_pointed_out_and_a_kept_ones_end_is_told(open_notebook):
    first = open_notebook()
    first.run("%session_id_prefix one\n%keep_session\nimport os")
    first.close()
    second = open_notebook()
    started = second.run("%session_id_prefix two\n%keep_session\nimport os")
    assert "kept session one-" in started.stderr
    second.fail("os._exit(1)")
    status = second.run("%status").stdout
    assert "Kept session one-" in status
    assert "has ended because its kernel" in status
    assert "Reconnected to session one-" in second.run("%reconnect").stdout
    second.run("%stop_session")


def test_a_masked_tag_is_nowhere_in_clear(open_notebook, traces):
    notebook = open_notebook()
    notebook.run('%%tags\n{"team": "vision", "api_token": "hunter2"}')
    notebook.run("import os")
    assert "hunter" not in json.dumps(traces.records()), "the first record, before it is rewritten"
    notebook.run('%%tags\n{"source": "https://me:hunter3@host/x"}')
    for shown in (
        json.dumps(notebook.run("%status").displays),
        json.dumps(notebook.run("%list_sessions").displays),
        command(traces, "sessions", "--json"),
        json.dumps(traces.records()),
    ):
        assert "hunter" not in shown
        assert all(each in shown for each in ("vision", "api_token", "https://****@host/x"))


@pytest.mark.parametrize(
    "kernel_name", [pytest.param("glue_ray", marks=pytest.mark.full), "python3"]
)
def test_a_new_pages_request_shows_the_cells_that_it_waits_behind(
    open_notebook, tmp_path, kernel_name
):
    notebook = open_notebook(kernel_name=kernel_name)
    notebook.run("%load_ext glue_ray_magics")
    notebook.run("%glue_ray\nimport os")
    in_two_parts = NIGHT.replace("raise ", "%session_id\ntime.sleep(1); print('saved')  # ")
    cell = notebook.start(in_two_parts)
    notebook.wait_for(lambda: cell.displays)
    notebook.start("print('evaluated')")
    in_a_run_all = notebook.start("%session_output")
    notebook.client.session.session = "the page after a reload"
    waiting = notebook.start("%reconnect")
    notebook.wait_for(lambda: waiting.displays, result=waiting)
    assert (cell.idle, in_a_run_all.messages) == (False, [])
    (tmp_path / "dawn").touch()
    assert notebook.finish(waiting).ok
    assert page(waiting) == [*WHOLE_NIGHT[:3], "saved", "evaluated"]
    assert page(in_a_run_all) == ["evaluated"]

    cell = notebook.start(
        NIGHT.replace("dawn", "noon").replace("raise ", "os._exit(1)  # "), stop_on_error=True
    )
    notebook.wait_for(lambda: cell.displays)
    notebook.client.session.session = "a third page"
    waiting = notebook.start("%session_output")
    notebook.wait_for(lambda: waiting.displays, result=waiting)
    (tmp_path / "noon").touch()
    assert "The session ended because its kernel" in notebook.finish(waiting).traceback
