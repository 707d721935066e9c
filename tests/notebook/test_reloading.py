"""Reloading the tab, coming back and TensorBoard, in real JupyterLab in a real browser."""

import contextlib
import json
import re
import shutil

import pytest

from tests.backends.jobs.cells import glue_ray
from tests.backends.jobs.cluster import stock_cluster
from tests.backends.jobs.ingress import ingress_before
from tests.support.jupyterlab import open_jupyterlab
from tests.support.notebook import Notebook, write_notebook

pytestmark = pytest.mark.full

FIT = """%%distributed
import os, time, numpy as np, tensorflow as tf
def after_epoch(epoch, logs):
    print('line', epoch, flush=True)
    while epoch in (2, 5) and not os.path.exists(f'after-{epoch}'): time.sleep(0.05)
    if epoch == 8: raise ArithmeticError('the loss ' + 'diverged')
model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(1)])
model.compile('sgd', 'mse')
callback = tf.keras.callbacks.LambdaCallback(on_epoch_end=after_epoch)
model.fit(np.ones((64, 3)), np.ones(64), epochs=20, callbacks=[callback])
"""
COUNT = """
import os, time
runs = globals().get('runs', 0) + 1
for line in range(9):
    print('line', line, flush=True)
    while line == 4 and not os.path.exists({flag!r}): time.sleep(0.05)
"""
TENSORBOARD = "%load_ext tensorboard\n%tensorboard --logdir logs --port 0 --load_fast false"


@pytest.fixture
def expect():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium on PATH")
    expect = pytest.importorskip("playwright.sync_api").expect
    expect.set_options(timeout=90_000)
    return expect


@contextlib.contextmanager
def stopping_kept_sessions(variables):
    try:
        yield
    finally:
        for each in glue_ray(variables, "sessions"):
            if not each["ended"]:
                glue_ray(variables, "stop", each["session_id"])


def lines_of(text):
    return [int(each) for each in re.findall(r"^line (\d+)$", text, re.MULTILINE)]


def test_a_reload_during_a_fit_that_later_fails_loses_no_line(expect, tmp_path, traces):
    def assert_whole(output):
        expect(output).to_contain_text("Cell 1 failed")
        text = output.inner_text()
        assert lines_of(text) == list(range(9))
        assert len(re.findall(r"Epoch \d+/20 ·", text)) == 1
        assert text.index("/20 ·") < text.index("line 8") < text.index("the loss diverged")

    settings = "%number_of_workers 1\n%keep_session"
    cells = [settings, FIT, "%reconnect", "%status", "%reconnect", TENSORBOARD]
    path = write_notebook(tmp_path / "night.ipynb", cells)
    with stopping_kept_sessions(traces.variables), open_jupyterlab(path, traces.variables) as lab:
        lab.run(0)
        expect(lab.run(1)).to_contain_text("line 2")
        lab.reload()
        (tmp_path / "after-2").touch()
        # The kernel is still busy with the fit.
        expect(lab.run(2)).to_contain_text("line 5")
        expect(lab.output(2)).to_contain_text("/20 ·")
        (tmp_path / "after-5").touch()
        assert_whole(lab.output(2))

        lab.restart_kernel()
        expect(lab.run(3)).to_contain_text("Kept session")
        assert_whole(lab.run(4))

        frame = lab.run(5).frame_locator("iframe")
        expect(frame.locator("app-header")).to_contain_text("TensorBoard")
        expect(lab.output(5).get_by_text("forward port")).to_be_hidden()
    traces.assert_gone()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with stock_cluster(tmp_path_factory.mktemp("cluster"), nodes=1) as cluster:
        yield cluster


def test_coming_back_through_a_dashboard(expect, cluster, tmp_path, traces):
    variables, flag = {**cluster.variables, **traces.variables}, tmp_path / "flag"
    path = write_notebook(tmp_path / "back.ipynb", ["%reconnect", TENSORBOARD])
    with stopping_kept_sessions(variables):
        with Notebook(tmp_path, variables) as first:
            cell = first.start("%keep_session\n" + COUNT.format(flag=str(flag)) + "1 / 0")
            first.wait_for(lambda: "line 4" in cell.stdout, result=cell)
            watched = glue_ray(variables, "output")
            assert watched["cell"]["state"] == "running"
        with open_jupyterlab(path, variables) as lab:
            expect(lab.run(0)).to_contain_text("line 4")
            flag.touch()
            expect(lab.output(0)).to_contain_text(re.compile("Cell 1 failed.*ZeroDivisionError"))
            assert lines_of(lab.output(0).inner_text()) == list(range(9))

            # As if the head were another machine.
            jupyter = re.match(r"http://[^/]+", lab.page.url)[0]
            lab.page.route(lambda url: not url.startswith(jupyter), lambda route: route.abort())
            advice = lab.run(1).get_by_text(re.compile(r"ssh -N -L \d+:localhost:\d+"))
            expect(advice).to_be_visible()
            expect(lab.output(1).locator("iframe")).to_be_hidden()


def test_an_expired_login_starts_no_second_session(cluster, tmp_path):
    def log_in():
        headers = json.dumps({"Cookie": ingress.login})
        notebook.run(f"%%local\nimport os; os.environ['RAY_JOB_HEADERS'] = {headers!r}")

    flag, jobs = tmp_path / "flag", len(cluster.jobs())
    with (
        ingress_before(cluster.port, "login=monday") as ingress,
        stopping_kept_sessions(cluster.variables),
        Notebook(tmp_path, {**cluster.variables, "GLUE_RAY_CLUSTER": ingress.url}) as notebook,
    ):
        log_in()
        cell = notebook.start(COUNT.format(flag=str(flag)))
        notebook.wait_for(lambda: "line 4" in cell.stdout, result=cell)
        ingress.login = "login=tuesday"
        assert notebook.finish(cell).ename == "OutOfReachError"
        assert "still out of reach" in notebook.fail("print(runs)").evalue
        assert "attaches to it again" in notebook.run("%status").stdout

        log_in()
        again = notebook.start("print('runs', runs)")
        notebook.wait_for(lambda: "in reach again" in again.stderr, result=again)
        flag.touch()
        assert notebook.finish(again).stdout.endswith("line 8\nruns 1\n")
        assert len(cluster.jobs()) == jobs + 1

        # One that has ended meanwhile is told of before another starts.
        ingress.login = "login=wednesday"
        notebook.fail("print(runs)")
        (job,) = [each for each in cluster.jobs() if each["status"] == "RUNNING"]
        glue_ray(cluster.variables, "stop", job["metadata"]["glue-ray-session"])
        log_in()
        assert "variables are gone" in notebook.fail("print(runs)").evalue
        assert "No session is running" in notebook.run("%status").stdout
