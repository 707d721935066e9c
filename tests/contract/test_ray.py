"""Ray inside a cell. These tests also exercise every name in cluster/ray_private.py."""

import re
import time

import pytest

from tests.support.notebook import wait_until

pytestmark = [pytest.mark.not_on("memory"), pytest.mark.soak_on("jobs")]

SLEEPER = """
import time

@ray.remote
def sleeper(seconds=300):
    print("asleep")
    time.sleep(seconds)

@ray.remote
class Counter:
    count = 0

    def add(self):
        self.count += 1
        print("count", self.count)
        return self.count
"""


def cpus_in_use(session):
    return session.evaluate(
        "ray.cluster_resources()['CPU'] - ray.available_resources().get('CPU', 0)"
    )


@pytest.fixture
def session(session):
    session.run(SLEEPER)
    return session


def test_tasks_run_on_both_nodes(session):
    nodes = session.evaluate(
        "len(set(ray.get([where.remote() for _ in range(2)])))",
        "@ray.remote(num_cpus=8)\ndef where():\n    time.sleep(4)\n"
        "    return ray.get_runtime_context().get_node_id()",
    )
    assert nodes == 2


def test_prints_of_tasks_and_actors_appear_under_their_own_cell(session, backend):
    session.run("counter = Counter.remote()")
    for count in range(1, 6):
        result = session.run("ray.get(counter.add.remote());")
        assert re.fullmatch(rf"\(Counter pid=\d+.*\) count {count}\n", result.stdout)
    if backend == "local":
        ordered = session.run("ray.get(counter.add.remote()); print('afterwards')").stdout
        assert ordered.endswith("count 6\nafterwards\n")
    result = session.run("ray.get(ray.remote(lambda: print('<script>x</script>')).remote());")
    assert result.stdout.endswith(") <script>x</script>\n")
    assert not result.displays
    session.run("del counter")


def test_a_failed_task_shows_its_prints_and_its_traceback(session):
    result = session.fail(
        "@ray.remote\ndef failing():\n    print('before')\n    raise KeyError('inside')\n"
        "ray.get(failing.remote())"
    )
    assert "before" in result.stdout
    assert "KeyError: 'inside'" in result.traceback


def test_chatter_goes_to_the_logs_and_warnings_stay(session):
    result = session.run(
        "def speak():\n    import logging\n    log = logging.getLogger('ray.example')\n"
        "    log.info('mere chatter')\n    log.warning('a real warning')\n"
        "    log.warning('malformed', 1)\n"
        "speak(); ray.get(ray.remote(speak).remote())"
    )
    assert len(re.findall(r"a real warning$", result.text, re.MULTILINE)) == 2
    assert "mere chatter" not in result.text
    assert session.run("%session_logs").stdout.count("mere chatter") == 2


def test_progress_bars_update_one_display(session):
    result = session.run(
        "@ray.remote\ndef work():\n    from ray.experimental.tqdm_ray import tqdm\n"
        "    for _ in (bar := tqdm(range(20), desc='rows')):\n        time.sleep(0.15)\n"
        "    bar.close()\n"
        "    for step in range(1, 21):\n        print(f'\\r{step}/20 [==>]', end='', flush=True)\n"
        "        time.sleep(0.05)\n    print()\nray.get(work.remote())"
    )
    (board,) = result.displays
    assert re.search(r"rows \|█+\| 20/20", board["text/plain"])
    assert len(result.of_type("update_display_data")) >= 2
    assert re.fullmatch(r"\(work pid=.*\) 20/20 \[==>\]\n", result.stdout)


def test_ray_data_draws_a_bar_and_prints_no_chatter(session):
    result = session.run("len(ray.data.range(10, override_num_blocks=1).take_all())")
    assert result.value == "10"
    # A short job may finish before Ray Data has estimated its total.
    assert re.search(r"finished .* 10(/10)? row", result.displays[0]["text/plain"])
    assert result.stdout + result.stderr == ""


def test_an_interrupt_cancels_the_cells_tasks_and_spares_the_rest(session):
    session.run("counter = Counter.remote(); ray.get(counter.add.remote())")
    session.run("earlier = sleeper.remote()")
    cell = session.start("refs = [sleeper.remote() for _ in range(2)]\n[ray.get(r) for r in refs]")
    session.wait_for(lambda: cell.stdout.count("asleep") >= 2)
    session.interrupt()
    assert session.finish(cell).ename == "KeyboardInterrupt"
    wait_until(lambda: cpus_in_use(session) == 1, what="only the earlier task running")
    assert session.evaluate("ray.get(counter.add.remote())") == 2

    cell = session.start("print('waiting', flush=True); ray.get(earlier)")
    session.wait_for(lambda: "waiting" in cell.stdout)
    time.sleep(0.5)
    session.interrupt()
    session.finish(cell)
    wait_until(lambda: cpus_in_use(session) == 0, what="the awaited task ending")
    session.run("del counter, refs, earlier")


def test_an_interrupted_await_is_a_keyboard_interrupt(session):
    cell = session.start("await sleeper.remote()")
    session.wait_for(lambda: "asleep" in cell.stdout)
    session.interrupt()
    assert session.finish(cell).ename == "KeyboardInterrupt"
    wait_until(lambda: cpus_in_use(session) == 0)


def test_stacks_names_the_line_of_each_busy_worker(session):
    cell = session.run(
        "idle = Counter.remote(); ray.get(idle.add.remote()); busy = sleeper.remote()"
    )
    session.wait_for(lambda: "asleep" in cell.stdout)
    result = session.run("%stacks")
    assert re.fullmatch(
        r"\(sleeper pid=.*\) sleeper, line 6 .*time.sleep\(seconds\)\n", result.stdout
    )
    assert not result.stderr
    session.run("ray.cancel(busy, force=True); del idle, busy")


@pytest.mark.full
def test_a_wait_for_resources_explains_itself(session):
    session.run("hogs = [Counter.options(num_cpus=8).remote() for _ in range(2)]")
    session.run("ray.get([hog.add.remote() for hog in hogs])")
    cell = session.start("ray.get(sleeper.options(num_cpus=2).remote(0))")
    session.wait_for(lambda: "_workers" in cell.stderr, result=cell)
    session.interrupt()
    session.finish(cell)
    session.run("del hogs")
    for expected in ("Asked for: 2 CPU", "Free: 0 CPU, of 16 CPU", "actor Counter (2)"):
        assert expected in cell.stderr


def test_ray_init_is_accepted_and_says_what_had_no_effect(session):
    assert not session.run("ray.init('auto', ignore_reinit_error=True);").stderr
    assert "num_cpus had no effect" in session.run("ray.init(num_cpus=1);").stderr
    result = session.run("held = ray.put(1)\nray.init(runtime_env={'env_vars': {'A': 'b'}});")
    assert "runtime_env had no effect" in result.stderr
    assert session.evaluate("ray.get(held)") == 1
    session.run("del held")
