"""Running a cell on the session: output, errors and counts."""

import os
import signal
import time

import pytest

from tests.support.notebook import Notebook, wait_until


@pytest.mark.on_glue
def test_variables_last_and_the_last_expression_is_shown(session):
    session.run("answer = sum([40, 2])")
    result = session.run("print('is', answer)\nanswer + 1")
    assert result.stdout.splitlines()[0] == "is 42"
    assert "43" in result.text


@pytest.mark.on_glue
def test_an_error_keeps_its_name_and_traceback(session):
    result = session.fail("def divide():\n    return 1 / 0\ndivide()")
    assert result.ename == "ZeroDivisionError"
    assert "divide" in result.traceback
    assert len(result.of_type("error")) == 1


@pytest.mark.on_glue
def test_cells_run_in_another_process_and_local_ones_do_not(session):
    assert session.evaluate("os.getpid()") != session.pid
    assert session.run("%%local\nimport os\nos.getpid()").value == str(session.pid)


@pytest.mark.on_glue
def test_the_notebook_kernel_does_not_import_ray(session):
    check = "%%local\nimport sys\n'ray' in sys.modules"
    assert session.run(check).value == "False"


@pytest.mark.on_glue
def test_literals_are_assigned_on_both_sides(session):
    session.run("width = 3")
    assert session.run("%%local\nwidth").value == "3"
    assert session.evaluate("width") == 3


@pytest.mark.on_glue
def test_an_interrupt_ends_the_cell_and_keeps_variables(session, backend, tmp_path):
    session.run("import time\nkept = sum([7])")
    if backend == "glue":  # which shows nothing until a cell ends
        cell = session.start(f"os.mkdir({str(tmp_path / 'begun')!r}); time.sleep(300)")
        wait_until((tmp_path / "begun").exists)
    else:
        cell = session.start("print('begun', flush=True); time.sleep(300)")
        session.wait_for(lambda: cell.stdout)
    session.interrupt()
    assert session.finish(cell, 60).ename == "KeyboardInterrupt"
    assert session.evaluate("kept") == 7


@pytest.mark.on_glue
def test_status_shows_markup_as_text(session):
    session.run('%%tags\n{"team": "<script>alert(1)</script>"}')
    (card,) = session.run("%status").displays
    assert "<script>alert(1)</script>" in card["text/plain"]
    assert "<script>" not in card["text/html"]
    assert "&lt;script&gt;" in card["text/html"]


@pytest.mark.on_glue
def test_the_session_is_listed(session):
    session_id = session.run("%session_id").stdout.strip()
    assert session_id in session.run("%list_sessions").text


@pytest.mark.on_glue
def test_another_notebook_cannot_start_a_session_with_this_ones_id(session, tmp_path):
    session_id = session.run("%session_id").stdout.strip()
    with Notebook(tmp_path, {**session.env, "GLUE_RAY_SESSION_ID": session_id}) as other:
        refused = other.fail("print(1)", timeout=60)
    assert refused.ename == "SessionStartError"
    assert f"%reconnect {session_id}" in refused.evalue
    assert session.run("%session_id").stdout.strip() == session_id


@pytest.mark.on_glue
def test_cells_fail_while_cluster_names_another_place(session):
    session.run("%cluster http://127.0.0.1:9")
    try:
        assert "%stop_session" in session.fail("print(1)").evalue
    finally:
        session.run(f"%cluster {session.env.get('GLUE_RAY_CLUSTER', 'local')}")
    assert session.run("print(1)").stdout.strip() == "1"


@pytest.mark.not_on("memory")
def test_status_says_what_the_cluster_has(session):
    text = session.run("%status").text
    for expected in ("2 alive, 2 asked for", "of 16 in use", "Ray 2.", "Idle stop", "Memory"):
        assert expected in text


def test_output_arrives_while_the_cell_runs(session):
    cell = session.start("import time\nprint('early', flush=True)\ntime.sleep(300)")
    session.wait_for(lambda: cell.stdout == "early\n")
    session.interrupt()
    assert session.finish(cell).ename == "KeyboardInterrupt"


def test_traceback_lines_match_the_cell(session):
    result = session.fail("%idle_timeout 60\n\nx = int('1')\nraise KeyError('here')")
    assert "line 4" in result.traceback


def test_parts_of_a_cell_run_in_order_and_count_once(session):
    before = session.run("pass").reply["execution_count"]
    result = session.run("print('one')\n%session_id\nprint('three')\n'four'")
    lines = result.stdout.splitlines()
    assert (lines[0], lines[2], result.value) == ("one", "three", "'four'")
    assert result.reply["execution_count"] == before + 1
    assert result.of_type("execute_result")[0]["execution_count"] == before + 1
    session.run("%%local\npass")
    assert session.run(f"Out[{before + 1}], len(In)").value == f"('four', {before + 4})"


def test_an_error_stops_the_cells_that_are_queued(session):
    failing = session.start("import time; time.sleep(1); 1 / 0", stop_on_error=True)
    queued = session.start("print('not reached')")
    assert session.finish(failing).ename == "ZeroDivisionError"
    assert session.finish(queued).reply["status"] == "aborted"
    time.sleep(0.5)


def test_native_output_lands_in_its_cell(session):
    assert session.run("os.system('echo from a child');").stdout == "from a child\n"


def test_our_magic_inside_a_block_says_where_it_belongs(session):
    assert "unindented" in session.fail("if True:\n    %stop_session").evalue


def test_a_setting_during_a_session_waits_for_the_next(session):
    assert "kept for the next" in session.run("%number_of_workers 3").stderr
    assert not session.run("%number_of_workers 2").stderr


@pytest.mark.not_on("local")
def test_many_lines_arrive_whole_and_in_order(session):
    result = session.run("for i in range(200_000):\n    print(i)")
    assert result.stdout == "".join(f"{i}\n" for i in range(200_000))


@pytest.mark.not_on("local")
@pytest.mark.full
@pytest.mark.soak_on("jobs")
def test_flushed_lines_survive_a_paused_notebook_kernel(session):
    cell = session.start("for i in range(20_000):\n    print(f'{i:2000}', flush=True)")
    session.wait_for(lambda: cell.messages)
    os.kill(session.pid, signal.SIGSTOP)
    try:
        time.sleep(6)
    finally:
        os.kill(session.pid, signal.SIGCONT)
    session.finish(cell)
    assert cell.stdout == "".join(f"{i:2000}\n" for i in range(20_000))
    assert len(cell.messages) < 5_000


@pytest.mark.not_on("local")
def test_a_huge_output_is_refused_and_the_session_goes_on(session):
    result = session.fail("print('x' * 200_000_000)")
    assert "limit is 128 MB" in result.evalue
    assert session.run("1 + 1").value == "2"
