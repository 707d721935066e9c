"""Whole notebooks on the stand-in, through a real kernel."""

import base64
import os
import re
import signal
from pathlib import Path

import nbformat
import pytest

from tests.backends.glue.driver import is_running_a_statement, wait_for
from tests.backends.glue.standin import drop_reply, refuse
from tests.support.notebook import (
    Notebook,
    cell_text,
    run_nbconvert,
    start_nbconvert,
    write_notebook,
)

pytestmark = pytest.mark.no_ray

DOCS = Path(__file__).parents[3] / "docs" / "glue.md"
CLOSED = refuse("InvalidInputException", "Account not allowed to submit Glue Ray session")
DENIED = refuse("AccessDeniedException")
PLOT = "import matplotlib.pyplot as plt\nplt.plot([3, 1])\n%matplot plt"


def test_a_notebook_runs_once_although_replies_are_lost(glue, tmp_path):
    glue.fail("CreateSession", drop_reply)
    glue.fail("RunStatement", drop_reply)
    first_cell = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    cells = [first_cell, "epochs = 3\n%env STAGE=trial", "!echo $STAGE {epochs}", PLOT, "%status"]
    executed = run_nbconvert(write_notebook(tmp_path / "in.ipynb", cells), tmp_path).cells

    assert "on AWS Glue (us-east-1)" in cell_text(executed[2])
    assert cell_text(executed[2]).endswith("trial 3\n")
    assert base64.b64decode(executed[3].outputs[0].data["image/png"]).startswith(b"\x89PNG")
    assert "Z.2X" in cell_text(executed[4])
    assert len(glue.only_session().statements) == 3
    assert glue.running() == []


def failing(operation, fault):
    return lambda glue: glue.fail(operation, fault)


def created(change):
    return lambda glue: setattr(glue, "on_create", change)


def ending_as(state, **output):
    ended = {"State": state, "Output": output}
    return created(lambda session: setattr(session, "next_result", ended))


def timing_out(glue):
    def fault(handle):
        glue.only_session().end("TIMEOUT", "Idle for 60 minutes")
        return handle()

    glue.fail("RunStatement", fault)


def case(name, said, *, prepare=None, unset=None, cell="print(1)", full=True):
    return pytest.param(prepare, unset, cell, said, id=name, marks=[pytest.mark.full] * full)


@pytest.mark.parametrize(
    ("prepare", "unset", "cell", "said"),
    [
        case("no credentials", "No AWS credentials were found", unset="AWS_ACCESS_KEY_ID"),
        case("no region", "needs an AWS region", unset="AWS_REGION"),
        case("no role", "needs a role to run as", unset="GLUE_RAY_IAM_ROLE"),
        case("denied start", "action glue:CreateSession", prepare=failing("CreateSession", DENIED)),
        case("denied wait", "action glue:GetSession", prepare=failing("GetSession", DENIED)),
        case("denied cell", "action glue:RunStatement", prepare=failing("RunStatement", DENIED)),
        case("denied poll", "action glue:GetStatement", prepare=failing("GetStatement", DENIED)),
        case("closed", "2026-04-30.*%cluster local", prepare=failing("CreateSession", CLOSED)),
        case(
            "failed start",
            "AWS said: No room",
            prepare=created(lambda s: s.end("FAILED", "No room")),
        ),
        case("died", "AWS said: The driver process exited", cell="import os; os._exit(1)"),
        case("timed out", "timed out.*Idle for 60 minutes", prepare=timing_out),
        case("too long", "at most 68,000", cell="print(1)#" + "x" * 68_000),
        case(
            "failed stop",
            "could not be stopped",
            prepare=failing("StopSession", DENIED),
            cell="print(1)\n%stop_session",
            full=False,
        ),
        case("FAILED", "ZeroDivisionError: division by zero", cell="1 / 0", full=False),
        case("AVAILABLE", "Oops", prepare=ending_as("AVAILABLE", Status="error", ErrorName="Oops")),
        case("ERROR", "no node", prepare=ending_as("ERROR", ErrorValue="no node")),
        case("CANCELLED", "cancelled on Glue", prepare=ending_as("CANCELLED")),
    ],
)
def test_a_failure_fails_nbconvert_and_leaves_no_session(
    glue, tmp_path, prepare, unset, cell, said
):
    if prepare:
        prepare(glue)
    path = write_notebook(tmp_path / "in.ipynb", [cell, "print('carried on')"])
    with start_nbconvert(path, tmp_path, {unset: None} if unset else {}) as process:
        output, _ = process.communicate(timeout=120)
    assert process.returncode != 0
    assert re.search(said, output), output[-2000:]
    assert not any("carried on" in request["Code"] for request in glue.requests("RunStatement"))
    assert glue.running() == []


def test_working_by_hand(glue, tmp_path):
    with Notebook(tmp_path) as notebook:
        glue.provisioning_seconds = 600
        starting = notebook.start("print(1)")
        wait_for(lambda: glue.requests("GetSession"))
        notebook.interrupt()
        assert notebook.finish(starting).ename == "KeyboardInterrupt"
        assert glue.running() == []

        glue.provisioning_seconds = 0
        first = notebook.run("%keep_session\nimport time\nx = 5")
        assert "no completion, widgets" in first.stderr
        sleeping = notebook.start("time.sleep(600)")
        wait_for(lambda: is_running_a_statement(glue))
        notebook.interrupt()
        assert notebook.finish(sleeping).ename == "KeyboardInterrupt"

        notebook.run("y = 1")
        for cell in ("%%distributed\nx", "%stacks", "%push y", "%download a", "%pip install a"):
            assert notebook.fail(cell).ename == "NotSupportedError"
        notebook.run('%%tags\n{"team": "vision"}')
        (session_id,) = glue.running()
        assert glue.sessions[session_id].tags["team"] == "vision"
        assert session_id in notebook.run("%list_sessions").text
        assert "CloudWatch" in notebook.run("%session_logs").text
        notebook.run("print('the last word')")

    assert glue.running() == [session_id]
    with Notebook(tmp_path) as notebook:
        assert "the last word" in notebook.run(f"%reconnect {session_id[:8]}").stdout
        assert notebook.run("x").value == "5"
        glue.sessions[session_id].end("TIMEOUT")
        assert notebook.fail("x").ename == "SessionLostError"
        assert notebook.fail("x").ename == "NameError"
    assert glue.running() == []


@pytest.mark.parametrize(
    ("target", "when"),
    [
        ("kernel", "running"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                ("kernel", "starting"),
                ("nbconvert", "running"),
                ("nbconvert", "starting"),
            ]
        ),
    ],
)
def test_sigterm_ends_the_bill(glue, tmp_path, target, when):
    glue.provisioning_seconds = 600 if when == "starting" else 0
    where = "%%local\nimport os, pathlib; pathlib.Path('pid').write_text(str(os.getpid()))"
    path = write_notebook(
        tmp_path / "in.ipynb", [where, "import time; time.sleep(600)", "print(1)"]
    )
    with start_nbconvert(path, tmp_path, options=["--allow-errors"]) as process:
        try:
            wait_for(lambda: glue.requests("GetSession"), 90)
            wait_for(lambda: when == "starting" or is_running_a_statement(glue))
            kernel = int((tmp_path / "pid").read_text())
            os.kill(kernel if target == "kernel" else process.pid, signal.SIGTERM)
            process.communicate(timeout=60)  # the kernel holds the pipe too
        finally:
            process.kill()
    assert glue.only_session().status == "STOPPED"


def test_the_settings_cells_of_aws_sample(glue, tmp_path, shared):
    sample = nbformat.read(shared / "acceptance" / "glue_tensorflow_ray.ipynb", as_version=4)
    with Notebook(tmp_path) as notebook:
        for cell in (*sample.cells[:2], {"source": "pass"}, sample.cells[-1]):
            notebook.run(cell["source"])
        assert glue.running() == []
    (request,) = glue.requests("CreateSession")
    assert request["Id"].startswith("tensorflow-ray-")
    assert (request["Command"]["Name"], request["NumberOfWorkers"]) == ("glueray", 2)
    assert request["DefaultArguments"].items() >= {
        ("--additional-python-modules", "ray[ml],tensorflow"),
        ("--auto-scaling-ray-min-workers", "1"),
        ("--object_store_memory_worker", "10"),
    }
