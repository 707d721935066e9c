"""Cells on the stand-in: every reply shape, and every way for a call to go wrong."""

import base64

import pytest

from glue_ray_magics.backends.glue import results, statements
from glue_ray_magics.backends.glue.faults import Outcome
from glue_ray_magics.link.errors import SessionLostError
from tests.backends.glue.driver import is_running_a_statement, wait_for
from tests.backends.glue.standin import (
    RESULTS_BUCKET,
    accept_then,
    drop_and_accept_late,
    drop_reply,
    drop_request,
    refuse,
)

pytestmark = pytest.mark.no_ray

THROTTLE = refuse("ThrottlingException")
BREAK = refuse("InternalServiceException", status=500)
FOREVER = "import time\nwhile True: time.sleep(0.01)"
COUNT = "runs = globals().get('runs', 0) + 1\nruns"


@pytest.fixture
def short_listing(monkeypatch):
    monkeypatch.setattr(statements, "LISTING_SECONDS", dict.fromkeys(Outcome, 0.2))


@pytest.mark.parametrize("shape", ["s3", "inline"])
def test_rays_replies_become_streams_and_a_value(driver, glue, shape):
    glue.shape = shape
    cell = driver.run("import sys\nprint('é ☃')\nprint('careful', file=sys.stderr)\n6 * 7")
    assert (cell.stream(), cell.stream("stderr")) == ("é ☃\n", "careful\n")
    assert cell.value == {"text/plain": "42"}
    assert [each.type for each in cell.messages] == [
        *("status", "stream", "stream", "execute_result", "execute_reply", "status")
    ]
    assert (
        cell.reply["execution_count"] == cell.contents("execute_result")[0]["execution_count"] == 7
    )
    assert driver.run("x = 1").value == {}


def test_the_public_models_reply_becomes_a_stream(driver, glue):
    glue.shape = "livy"
    assert driver.run("print('a')\n6 * 7").stream() == "a\n42\n"


@pytest.mark.parametrize("shape", ["s3", "inline"])
def test_an_image_is_shown(driver, glue, shape):
    glue.shape = shape
    figure = "class plt:\n    def savefig(file, format): file.write(b'\\x89PNG')\n%matplot plt"
    assert base64.b64decode(driver.run(figure).value["image/png"]) == b"\x89PNG"


@pytest.mark.parametrize("shape", ["s3", "livy"])
def test_an_error_keeps_its_name_and_traceback(driver, glue, shape):
    glue.shape = shape
    cell = driver.run("x = 1\n\nraise ValueError('two\\nlines')")
    assert cell.error == "ValueError: two\nlines"
    assert '"<statement>", line 3' in "\n".join(cell.reply["traceback"])
    assert driver.run("x").reply["status"] == "ok"


def test_output_before_an_error_is_kept(driver):
    cell = driver.run("print('before')\n1 / 0")
    assert (cell.stream(), cell.error) == ("before\n", "ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    ("ended", "error"),
    [
        ({"State": "AVAILABLE", "Output": {}}, "StatementFailed: Glue ended the cell as AVAILABLE"),
        ({"State": "ERROR", "Output": {"ErrorValue": "no node"}}, "StatementFailed: no node"),
        ({"State": "ERROR"}, "StatementFailed: Glue ended the cell as ERROR"),
        ({"State": "FAILED", "Output": {"Data": {"Result": "Killed"}}}, "StatementFailed: Killed"),
        ({"State": "CANCELLED"}, "StatementCancelled"),
        ({"State": "SOMETHING_NEW"}, "StatementFailed: Glue ended the cell as SOMETHING_NEW"),
        ({"State": "COMPLETED", "Output": "?"}, "ClusterError: Glue's answer was not understood"),
    ],
)
def test_every_failed_state_is_an_error(driver, glue, ended, error):
    driver.start()
    glue.only_session().next_result = ended
    assert driver.run("1").error.startswith(error)


def test_a_result_that_cannot_be_read_is_an_error(driver, glue):
    driver.start()
    data = {"MimeType": "text/uri-list", "StdErr": f"s3://{RESULTS_BUCKET}/never-written"}
    glue.only_session().next_result = {"State": "COMPLETED", "Output": {"Data": data}}
    assert driver.run("1").value == {}
    data["Result"] = "s3://no-such-bucket/result"
    glue.only_session().next_result = {"State": "COMPLETED", "Output": {"Data": data}}
    assert "The cell ran, but its output in s3://no-such-bucket/result" in driver.run("1").error


def test_a_huge_output_is_cut_and_says_where_the_rest_is(driver, monkeypatch):
    monkeypatch.setattr(results, "MAX_OBJECT_BYTES", 100)
    shown = driver.run("print('x' * 500)").stream()
    assert shown.startswith("x" * 100 + "\n[Cut at 100 bytes. The whole is in s3://")


def test_shell_commands_and_env_run_on_the_session(driver):
    driver.run("name = 'you'\n%env GREETING=hello {name}")
    assert driver.run("for n in (1, 2):\n    !echo $GREETING {n} 'it''s'").stream() == (
        "hello you 1 its\nhello you 2 its\n"
    )
    assert driver.run("lines = !echo a; echo b\nlines").value == {"text/plain": "['a', 'b']"}
    assert driver.run("%env GREETING").value == {"text/plain": "'hello you'"}
    assert driver.run("text = '''\n%time\n!x'''\n(7\n% 4), text").value == {
        "text/plain": r"(3, '\n%time\n!x')"
    }


def test_plot_magics_reach_glue_as_typed_and_matplotlib_is_skipped(driver, glue):
    figure = "class fig:\n    to_json = lambda: '{\"data\": []}'\n%plotly fig"
    cell = driver.run(f"%matplotlib inline\n{figure}")
    assert glue.requests("RunStatement")[0]["Code"] == f"pass\n{figure}"
    assert cell.value == {"application/vnd.plotly.v1+json": {"data": []}}
    assert "%matplotlib is skipped" in driver.notices[0]


@pytest.mark.parametrize("cell", ["%%distributed\nx = 1", "%stacks", "x = 1\n%pip install toolz"])
def test_magics_that_need_the_agent_are_refused_unsent(driver, glue, cell):
    assert "is not available on Glue" in driver.run(cell).error
    assert glue.requests("RunStatement") == []


def test_the_size_limit(driver, glue):
    assert driver.run("'é'".ljust(68_000)).value == {"text/plain": "'é'"}
    assert "68,001 characters, and Glue takes at most 68,000" in driver.run("1".ljust(68_001)).error


def test_an_interrupt_cancels_the_statement_and_keeps_the_session(driver, glue):
    driver.run("x = 5")
    header = driver.send(FOREVER)
    wait_for(lambda: is_running_a_statement(glue))
    driver.channel.interrupt()
    assert driver.finish(header).error == "KeyboardInterrupt: "
    assert glue.only_session().statements[-1]["State"] == "CANCELLED"
    assert driver.run("x").value == {"text/plain": "5"}


def test_an_interrupt_that_glue_refuses_says_that_the_cell_runs_on(driver, glue):
    glue.fail("CancelStatement", refuse("AccessDeniedException"))
    header = driver.send(FOREVER)
    wait_for(lambda: is_running_a_statement(glue))
    driver.channel.interrupt()
    error = driver.finish(header).error
    assert "may still be running" in error
    assert "glue:CancelStatement" in error


def test_an_interrupt_ends_the_wait_for_a_busy_session(driver, glue):
    glue.fail("RunStatement", *[refuse("SessionBusyException")] * 10_000)
    header = driver.send("1")
    wait_for(lambda: len(glue.requests("RunStatement")) > 6)
    driver.channel.interrupt()
    assert driver.finish(header).error == "KeyboardInterrupt: The cell was not sent."
    assert driver.notices == ["The Glue session is busy with another statement. Waiting."]


@pytest.mark.parametrize(
    "fault",
    [
        drop_reply,
        drop_and_accept_late(0.5),
        accept_then(BREAK),
        accept_then(refuse("OperationTimeoutException")),
    ],
)
def test_a_statement_whose_reply_is_lost_runs_once(driver, glue, fault):
    glue.shape = "inline"
    for _ in range(4):  # the same code before, and more than one page of it
        driver.run(COUNT)
    glue.fail("RunStatement", fault)
    assert driver.run(COUNT).value == {"text/plain": "5"}
    assert len(glue.requests("RunStatement")) == len(glue.only_session().statements) == 5


def test_a_statement_that_glue_did_not_take_is_sent_again(driver, glue, short_listing):
    glue.fail("RunStatement", THROTTLE, BREAK, refuse("ResourceNumberLimitExceededException"))
    assert driver.run(COUNT).value == {"text/plain": "1"}
    assert len(glue.only_session().statements) == 1


def test_a_statement_that_could_yet_arrive_is_not_sent_again(driver, glue, short_listing):
    glue.fail("RunStatement", drop_request)
    assert "not sent again" in driver.run(COUNT).error
    assert len(glue.requests("RunStatement")) == 1


def test_a_statement_is_recognised_in_a_list_without_code(driver, glue):
    def without_code(handle):
        return {"Statements": [{"Id": each["Id"]} for each in handle()["Statements"]]}

    glue.fail("RunStatement", accept_then(BREAK))
    glue.fail("ListStatements", *[without_code] * 100)
    assert driver.run(COUNT).value == {"text/plain": "1"}
    assert len(glue.requests("RunStatement")) == 1


def test_a_lost_reply_without_the_right_to_list_is_not_sent_again(driver, glue):
    glue.fail("RunStatement", drop_reply)
    glue.fail("ListStatements", refuse("AccessDeniedException"))
    assert "glue:ListStatements" in driver.run(COUNT).error
    assert len(glue.only_session().statements) == 1


def test_polling_outlasts_passing_faults(driver, glue):
    glue.fail("GetStatement", *[THROTTLE, BREAK, drop_request] * 4)
    assert driver.run("1").value == {"text/plain": "1"}
    assert len(driver.notices) == 1


def test_polling_gives_up_at_the_reconnect_timeout(driver, glue):
    driver.settings.assign("reconnect_timeout", "0.003")
    glue.fail("GetStatement", *[drop_request] * 10_000)
    assert f"%reconnect {driver.start().info.session_id}" in driver.run("1").error


def test_polling_backs_off(driver, glue):
    driver.run("import time; time.sleep(1.5)")
    assert len(glue.requests("GetStatement")) < 30  # at the first pace it would be 75


@pytest.mark.parametrize(
    ("status", "reason"), [("TIMEOUT", "timed out"), ("FAILED", "failed"), ("STOPPED", "stopped")]
)
@pytest.mark.parametrize("during_a_cell", [False, True])
def test_a_session_that_ends_is_lost_with_its_reason(driver, glue, status, reason, during_a_cell):
    driver.start()
    if during_a_cell:
        header = driver.send(FOREVER)
        wait_for(lambda: is_running_a_statement(glue))
    glue.only_session().end(status, "Out of luck")
    with pytest.raises(SessionLostError, match=f"{reason}.*AWS said: Out of luck"):
        driver.finish(header if during_a_cell else driver.send("1"))
