"""Starting, listing, attaching to and stopping sessions. None may be left running by accident."""

import threading
import time

import pytest

from glue_ray_magics.backends.glue import sessions
from glue_ray_magics.backends.glue.api import GlueApi
from glue_ray_magics.link.errors import (
    ClusterError,
    NoSessionError,
    NotSupportedError,
    SessionStartError,
)
from tests.backends.glue.driver import Driver, is_running_a_statement, wait_for
from tests.backends.glue.standin import ROLE, accept_then, drop_reply, drop_request, refuse

pytestmark = pytest.mark.no_ray

DENY = refuse("AccessDeniedException")
BREAK = refuse("InternalServiceException", status=500)


def interrupt_after(driver, monkeypatch, interrupted_operation):
    call_once, pending = GlueApi.call_once, [interrupted_operation]

    def interrupted(api, operation, **request):
        answer = call_once(api, operation, **request)
        if operation in pending:
            pending.clear()
            raise KeyboardInterrupt
        return answer

    monkeypatch.setattr(GlueApi, "call_once", interrupted)
    with pytest.raises(KeyboardInterrupt):
        driver.start()


def test_start_waits_for_provisioning(driver, glue):
    glue.provisioning_seconds = 0.5
    driver.start()
    assert glue.only_session().status == "READY"


@pytest.mark.parametrize(
    "fault", [drop_reply, drop_request, accept_then(BREAK), refuse("ThrottlingException")]
)
def test_a_troubled_creation_makes_exactly_one_session(driver, glue, fault):
    glue.fail("CreateSession", fault)
    assert [driver.start().info.session_id] == list(glue.sessions)


def test_both_replies_dropped_leave_one_session_and_one_statement(driver, glue):
    glue.fail("CreateSession", drop_reply)
    glue.fail("RunStatement", drop_reply)
    assert driver.run("6 * 7").value == {"text/plain": "42"}
    assert len(glue.only_session().statements) == 1


def test_a_creation_that_is_never_confirmed_is_stopped(driver, glue):
    glue.fail("CreateSession", drop_reply, *[drop_request] * 10)
    with pytest.raises(ClusterError, match="got no answer"):
        driver.start()
    assert glue.only_session().status == "STOPPED"


def test_someone_elses_session_with_our_id_is_left_alone(driver, glue):
    driver.settings.assign("session_id", "shared")
    driver.start()
    for blinding in ([], [DENY]):
        glue.fail("GetSession", *blinding)
        with pytest.raises(SessionStartError, match="%reconnect shared"):
            Driver(driver.settings).start()
    assert glue.running() == ["shared"]


@pytest.mark.parametrize("operation", ["CreateSession", "GetSession"])
def test_an_interrupted_start_stops_the_session(driver, glue, monkeypatch, operation):
    glue.provisioning_seconds = 600
    interrupt_after(driver, monkeypatch, operation)
    assert glue.only_session().status == "STOPPED"


def test_a_second_interrupt_does_not_cut_the_stop_short(driver, glue, monkeypatch):
    real_stop = sessions.stop

    def interrupted_stop(*arguments):
        monkeypatch.setattr(sessions, "stop", real_stop)
        raise KeyboardInterrupt

    monkeypatch.setattr(sessions, "stop", interrupted_stop)
    interrupt_after(driver, monkeypatch, "GetSession")
    assert glue.only_session().status == "STOPPED"


def test_a_session_too_young_to_stop_is_deleted(driver, glue, monkeypatch):
    glue.provisioning_seconds = 600
    glue.fail("StopSession", refuse("IllegalSessionStateException"))
    interrupt_after(driver, monkeypatch, "GetSession")
    assert glue.sessions == {}


def test_a_start_that_never_ends_is_stopped(driver, glue, monkeypatch):
    glue.provisioning_seconds = 600
    monkeypatch.setattr(sessions, "START_SECONDS", 0.2)
    with pytest.raises(SessionStartError, match="was not ready after"):
        driver.start()
    assert glue.running() == []


def test_a_failed_start_that_cannot_be_stopped_says_both(driver, glue):
    glue.fail("GetSession", DENY)
    glue.fail("StopSession", DENY)
    with pytest.raises(SessionStartError, match=r"(?s)glue:GetSession.*glue:StopSession.*billed"):
        driver.start()


def test_a_denied_pass_role_is_named(driver, glue):
    said = f"User: me is not authorized to perform: iam:PassRole on resource: {ROLE}"
    glue.fail("CreateSession", refuse("AccessDeniedException", said))
    with pytest.raises(ClusterError, match="needs the IAM action iam:PassRole"):
        driver.start()
    assert glue.requests("StopSession") == []


@pytest.mark.parametrize("wait", [True, False])
def test_stop_ends_the_session_even_if_its_reply_is_lost(driver, glue, wait):
    glue.fail("StopSession", drop_reply)
    assert driver.start().stop(wait=wait) == []
    assert glue.running() == []


def test_a_failed_stop_can_be_tried_again(driver, glue):
    glue.fail("StopSession", DENY)
    with pytest.raises(ClusterError, match=r"(?s)glue:StopSession.*aws glue stop-session"):
        driver.start().stop(wait=True)
    assert driver.run("1").value == {"text/plain": "1"}
    driver.channel.stop(wait=True)
    assert glue.running() == []


def test_a_hurried_stop_does_not_wait_for_a_stalled_glue(driver, glue):
    release = threading.Event()
    glue.fail("StopSession", lambda handle: release.wait(15) and handle())
    channel, began = driver.start(), time.monotonic()
    with pytest.raises(ClusterError, match="did not agree in time"):
        channel.stop(wait=False)
    assert time.monotonic() - began < 10
    release.set()
    wait_for(lambda: glue.running() == [])


def test_the_list_has_every_page_of_ray_sessions(driver, glue):
    for number in range(8):
        name = "glueetl" if number == 2 else "glueray"
        glue.CreateSession({"Id": f"s{number}", "Command": {"Name": name}})
    glue.sessions["s7"].end("FAILED", "No capacity")
    listed = driver.backend.list_sessions()
    assert [each.session_id for each in listed] == ["s0", "s1", "s3", "s4", "s5", "s6", "s7"]
    assert [each.reason for each in listed if each.ended] == ["it failed. AWS said: No capacity"]
    assert "No capacity" in driver.backend.logs("s7")

    driver.backend.stop("s0")
    assert glue.sessions["s0"].status == "STOPPED"
    for session_id, why in [("s2", "Spark"), ("s7", "No capacity"), ("s9", "has no session")]:
        with pytest.raises(NoSessionError, match=why):
            driver.attach(session_id)
    with pytest.raises(NoSessionError):
        driver.backend.stop("s9")


def test_attaching_follows_the_running_cell(driver, glue, tmp_path):
    gate = tmp_path / "gate"
    driver.send(f"import os, time\nwhile not os.path.exists('{gate}'): time.sleep(0.01)\nx = 5; x")
    wait_for(lambda: is_running_a_statement(glue))
    driver.channel.detach()
    header = driver.attach(driver.channel.info.session_id).catch_up()
    driver.heard.get()  # the first attachment's busy status
    gate.touch()
    assert driver.finish(header).contents("display_data")[0]["data"] == {"text/plain": "5"}
    assert driver.run("x + 1").value == {"text/plain": "6"}


def test_attaching_shows_what_the_last_cell_gave(driver, glue):
    driver.run("print('finished overnight')")
    driver.channel.detach()
    assert driver.attach(driver.channel.info.session_id).catch_up() is None
    assert driver.heard.get_nowait().content()["text"] == "finished overnight\n"


def test_status_and_tags(driver, glue):
    driver.settings.configure({"--db-password": "hunter2", "--stage": "trial"})
    channel = driver.start()
    owner = channel.info.tags["owner"]
    channel.call("tags", {"tags": {"team": "vision", "owner": "someone-else"}})
    assert glue.only_session().tags == {"team": "vision", "owner": owner}

    for blinding in ([], [DENY]):
        glue.fail("GetTags", *blinding)
        status = channel.call("status").value
        assert (status["state"], status["tags"]["team"]) == ("READY", "vision")
    assert status["details"]["Role"] == ROLE
    assert "--db-password **** --stage trial" in status["details"]["Arguments"]
    with pytest.raises(NotSupportedError):
        channel.call("push")


def test_the_doctor_starts_nothing_and_names_what_is_wrong(driver, glue, monkeypatch):
    def failed():
        return {each.check: each.detail for each in driver.backend.diagnose() if not each.ok}

    assert failed() == {}
    glue.fail("ListSessions", DENY)
    monkeypatch.delenv("GLUE_RAY_IAM_ROLE")
    assert list(failed()) == ["Role", "Glue"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "No AWS credentials" in failed()["AWS credentials"]
    monkeypatch.delenv("AWS_REGION")
    assert list(failed()) == ["AWS region"]
    assert glue.sessions == {}


def test_the_time_left_is_known_only_for_a_timeout_that_was_asked(driver, glue):
    assert "seconds_left" not in driver.start().call("status").value
    driver.channel.stop(wait=True)
    driver.settings.assign("timeout", 90)
    assert driver.start().call("status").value["seconds_left"] == pytest.approx(5400, abs=120)


def test_a_timeout_that_glue_refuses_is_named(driver, glue):
    driver.settings.assign("timeout", 90)
    refusal = refuse("InvalidInputException", "Timeout not supported for Ray jobs")
    glue.fail("CreateSession", refusal)
    with pytest.raises(ClusterError, match=r"does not take %timeout.*Unset it"):
        driver.start()


@pytest.mark.parametrize("variable", ["AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"])
def test_keys_renewed_on_disk_are_read_when_the_old_ones_expire(
    driver, glue, monkeypatch, tmp_path, variable
):
    def sign_in(key):
        keys = f"aws_access_key_id = {key}\naws_secret_access_key = s\n"
        (tmp_path / "keys").write_text(f"[default]\n{keys}")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv(variable, str(tmp_path / "keys"))
    sign_in("monday")
    driver.run("runs = 0")
    sign_in("tuesday")
    glue.expired_keys.add("monday")
    assert driver.run("runs += 1\nprint(runs)").stream() == "1\n"

    glue.expired_keys.add("tuesday")
    assert "does not accept the credentials" in driver.run("runs += 1").error
    sign_in("wednesday")
    assert driver.run("print(runs)").stream() == "1\n"
    driver.channel.stop(wait=True)
    assert glue.running() == []
