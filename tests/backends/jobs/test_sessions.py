"""Sessions on a stock cluster that requires a token, through a real `glue_ray` kernel."""

import contextlib
import json
import os
import random
import secrets
import signal
import time
from pathlib import Path

import pytest

from glue_ray_magics.cluster.ray_private import TRAINER_BASES
from glue_ray_magics.common.free_port import free_port
from glue_ray_magics.settings.argument_limits import MAX_CLUSTER_BYTES
from tests.backends.jobs.cells import (
    glue_ray,
    numbered_lines,
    on_each_node,
    session_id,
    stopping_notebook,
)
from tests.backends.jobs.cluster import stock_cluster
from tests.backends.jobs.nginx import NGINX, nginx_before
from tests.backends.jobs.proxy import Proxy
from tests.cluster.environment.index import Index, build_wheel
from tests.support.certificates import make_certificate
from tests.support.notebook import Notebook, wait_until

pytestmark = pytest.mark.full

COUNT_UNTIL_TOLD = """
import itertools, os, time
runs = globals().get("runs", 0) + 1
for number in itertools.count():
    print("line", number, flush=True)
    if os.path.exists({flag!r}):
        break
    time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with stock_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _no_session_outlives_its_test(cluster):
    yield
    with contextlib.suppress(OSError):  # the last test ends the cluster
        for job in cluster.jobs():
            if job["status"] == "RUNNING":
                glue_ray(cluster.variables, "stop", job["metadata"]["glue-ray-session"])


@pytest.fixture
def proxy(cluster):
    with contextlib.closing(Proxy(cluster.port)) as proxy:
        yield proxy


def through(url, cluster):
    return {**cluster.variables, "GLUE_RAY_CLUSTER": url}


def summary_of(cluster, wanted):
    sessions = glue_ray(cluster.variables, "sessions")
    return next(each for each in sessions if each["session_id"] == wanted)


def test_a_session_holds_nodes_names_its_files_and_leaves_nothing_else(cluster, tmp_path):
    with Notebook(tmp_path, {**cluster.variables, "ONLY_HERE": "1"}) as notebook:
        started = notebook.run("%min_workers 2\n%session_id_prefix team/a#1\nimport os")
        assert cluster.url in started.text
        assert notebook.evaluate("'ONLY_HERE' in os.environ") is False
        # The nodes stay held when the kernel reconnects, and all of their CPUs stay free.
        notebook.run("ray.init(runtime_env={'env_vars': {'A': 'b'}})")
        (group,) = notebook.evaluate("list(ray.util.placement_group_table().values())")
        assert (group["state"], len(set(group["bundles_to_node_id"].values()))) == ("CREATED", 2)
        assert notebook.evaluate("ray.available_resources()['CPU']") == 16

        notebook.run("actor = ray.remote(type('Held', (), {})).remote()")
        folder = Path(notebook.evaluate("os.getcwd()", "open('model.txt', 'w').close()"))
        assert cluster.node_folder(0) in folder.parents
        assert f"{folder}: model.txt" in notebook.run("%stop_session").stdout
        assert [job["status"] for job in cluster.jobs()][-1] == "SUCCEEDED"
        assert "it was stopped" in notebook.run("%session_logs").stdout
    assert os.listdir(folder) == ["model.txt"]
    cluster.assert_clean()


def test_every_line_arrives_once_through_fifty_cuts_and_a_silence(cluster, proxy, tmp_path):
    chance, flag = random.Random(50), tmp_path / "enough"
    with stopping_notebook(tmp_path, through(proxy.url, cluster)) as notebook:
        cell = notebook.start(COUNT_UNTIL_TOLD.format(flag=str(flag)))
        notebook.wait_for(lambda: "line 0" in cell.stdout, result=cell)
        handshakes = proxy.handshakes
        for _ in range(50):
            time.sleep(chance.uniform(0, 0.7))
            proxy.cut(chance.choice([0, 0.1, 0.2]))
        assert proxy.handshakes - handshakes >= 10, "the cuts must force new attachments"

        # Silence in the middle of a reconnect would get no notice of its own.
        until = time.monotonic() + 1
        notebook.wait_for(lambda: time.monotonic() > until)
        shown = len(cell.stdout)
        notebook.wait_for(lambda: len(cell.stdout) > shown, result=cell)
        notices = cell.text.count("Reconnecting")
        proxy.silent = True
        notebook.wait_for(lambda: cell.text.count("Reconnecting") > notices, 30, cell)
        proxy.silent = False
        proxy.cut()
        flag.touch()
        assert notebook.finish(cell).ok, cell.text
        last, runs = notebook.evaluate("(number, runs)")
        assert numbered_lines(cell.stdout) == list(range(last + 1))
        assert runs == 1
    cluster.assert_clean()


@pytest.mark.soak
def test_coming_back_after_a_killed_kernel_a_deadline_and_a_take_over(cluster, proxy, tmp_path):
    flag = tmp_path / "enough"
    with Notebook(tmp_path, cluster.variables) as first:
        first.run("import os")
        wanted = session_id(first)
        cell = first.start(COUNT_UNTIL_TOLD.format(flag=str(flag)))
        first.wait_for(lambda: "line 50" in cell.stdout, result=cell)
        os.kill(first.pid, signal.SIGKILL)
    seen = numbered_lines(cell.stdout)

    with stopping_notebook(tmp_path, through(proxy.url, cluster)) as second:
        rest = second.start(f"%reconnect_timeout 0.05\n%reconnect {wanted[:-3]}")
        second.wait_for(lambda: f"line {seen[-1] + 100}" in rest.stdout, result=rest)
        flag.touch()
        assert second.finish(rest).ok, rest.text
        shown = numbered_lines(rest.stdout)
        assert shown[0] <= seen[-1] + 1
        assert shown == list(range(shown[0], second.evaluate("number") + 1))

        proxy.refusing = True
        assert f"%reconnect {wanted}" in second.fail("print(runs)").evalue
        proxy.refusing = False
        second.run(f"%reconnect {wanted}")
        assert second.evaluate("runs") == 1

        # This one ends the session by shutting its kernel down.
        with Notebook(tmp_path, cluster.variables) as third:
            third.run(f"%reconnect {wanted}")
            assert "took over" in second.fail("print(runs)").evalue
            assert third.evaluate("runs") == 1
    cluster.assert_clean()


@pytest.mark.soak
def test_a_running_cell_is_never_idle_and_an_idle_session_ends_alone(cluster, tmp_path):
    done = tmp_path / "done"
    with Notebook(tmp_path, cluster.variables) as notebook:
        notebook.run("%idle_timeout 0.1\nimport time")
        wanted = session_id(notebook)
        cell = notebook.start(f"print('begun')\ntime.sleep(20)\nopen({str(done)!r}, 'w').close()")
        notebook.wait_for(lambda: "begun" in cell.stdout, result=cell)
        os.kill(notebook.pid, signal.SIGKILL)
    wait_until(done.exists, 60)
    cluster.assert_clean()
    assert "idle" in summary_of(cluster, wanted)["reason"]


@pytest.mark.skipif(not NGINX, reason="needs nginx")
@pytest.mark.soak
def test_behind_nginx(cluster, tmp_path):
    certificate = make_certificate(tmp_path)
    with (
        nginx_before(cluster.url, tmp_path, certificate) as root,
        stopping_notebook(tmp_path, {"RAY_AUTH_TOKEN": "mistaken"}) as notebook,
    ):

        def refusal(url):
            began = time.monotonic()
            result = notebook.fail(f"%cluster {url}\nprint(1)")
            assert time.monotonic() - began < 10
            assert result.ename == "ClusterError"
            return result.evalue

        assert "is not trusted" in refusal(f"{root}/team/ray")
        notebook.run(f"%cluster_ca {certificate.authority}")
        assert "connection was refused" in refusal(f"https://127.0.0.1:{free_port()}")
        assert "is not a Ray dashboard" in refusal(root)
        assert "refused the token from RAY_AUTH_TOKEN" in refusal(f"{root}/team/ray")

        notebook.run(f"%%local\nimport os\nos.environ['RAY_AUTH_TOKEN'] = {cluster.token!r}")
        cell = notebook.start("import time\nprint('early')\ntime.sleep(60)")
        notebook.wait_for(lambda: "early" in cell.stdout, result=cell)
        notebook.interrupt()
        assert notebook.finish(cell).ename == "KeyboardInterrupt"
        notebook.run("%%local\nsent = os.urandom(20 * 2**20)")
        notebook.run("%push sent\nback = sent[::-1]")
        notebook.run("%pull back")
        assert notebook.run("%%local\nback[::-1] == sent").value == "True"

        variables = {**cluster.variables, "GLUE_RAY_CLUSTER_CA": certificate.authority}
        findings = glue_ray(variables, "doctor", "--cluster", f"{root}/team/ray")
        assert [each["check"] for each in findings if each["ok"]][:4] == [
            *("reachability", "version", "credentials", "log access")
        ]
    cluster.assert_clean()


@pytest.mark.soak
def test_a_job_that_is_killed_or_stopped_from_outside_is_explained_and_cleared(cluster, tmp_path):
    with Notebook(tmp_path, cluster.variables) as notebook:
        lost = notebook.fail("import os, time\nos.kill(os.getppid(), 9)\ntime.sleep(60)")
        assert "its agent was killed by SIGKILL" in lost.evalue
        cluster.assert_clean()

        notebook.run("open('kept.txt', 'w').close()")
        wanted = session_id(notebook)
        assert "is ready" in glue_ray(cluster.variables, "logs", wanted)["logs"]
        assert notebook.evaluate("1 + 1") == 2, "asking for logs must not take the session over"
        assert "kept.txt" in glue_ray(cluster.variables, "stop", wanted)["notes"][0]
        assert "it was stopped" in notebook.fail("print(1)").evalue
        assert summary_of(cluster, wanted)["state"] == "STOPPED"
    cluster.assert_clean()


@pytest.mark.soak
def test_a_start_that_fails_or_is_interrupted_leaves_nothing(cluster, tmp_path):
    with Notebook(tmp_path, cluster.variables) as notebook:
        count = len(cluster.jobs())
        cell = notebook.start("print(1)")
        wait_until(lambda: len(cluster.jobs()) > count)
        notebook.interrupt()
        assert notebook.finish(cell).ename == "KeyboardInterrupt"

        notebook.run('%%configure\n{"--PIP_NO_INDEX": "1"}')
        failed = notebook.fail("%additional_python_modules absent-kit==3\nprint(1)")
        assert failed.ename == "PackageError"
        assert "-m pip install absent-kit==3" in failed.evalue
    cluster.assert_clean()


@pytest.mark.soak
def test_shared_storage_gets_no_warning_and_both_ray_trains_are_watched(cluster, tmp_path):
    setup = """
import importlib, types
from glue_ray_magics.cluster.kernel import storage_warning
from ray.train import RunConfig
from ray.train.data_parallel_trainer import DataParallelTrainer

def warning(path):
    trainer = types.SimpleNamespace(run_config=RunConfig(storage_path=path))
    return storage_warning.warning_for(trainer)
"""
    with stopping_notebook(tmp_path, cluster.variables) as notebook:
        assert notebook.evaluate(f"warning({str(tmp_path)!r})", setup) is None
        assert notebook.evaluate("warning('s3://bucket/runs')") is None
        for module, (name, _) in TRAINER_BASES.items():
            fit = f"importlib.import_module({module!r}).{name}.fit"
            assert "storage_warning" in notebook.evaluate(f"{fit}.__code__.co_filename")


def test_packages_reach_every_node_and_secrets_reach_no_log(cluster, tmp_path):
    """It adds a node to the cluster, so it comes late."""
    marker, typed, password = (secrets.token_hex(8) for _ in range(3))
    index = Index(tmp_path / "index")
    index.credentials = f"user:{password}"
    url = index.url.replace("//", f"//{index.credentials}@")
    for name in ("indexed", "later"):
        index.add(name, "1.0")
    outputs = []
    with contextlib.closing(index), stopping_notebook(tmp_path, cluster.variables) as notebook:
        outputs.append(notebook.run("%%configure\n" + json.dumps({"--PIP_INDEX_URL": url})))
        wheel = build_wheel(tmp_path / "dist", "sent", "1.0")
        outputs.append(notebook.run(f"%additional_python_modules indexed,{wheel}\nimport indexed"))
        wheel.unlink()
        outputs.append(notebook.run("%pip install later"))

        # The late node must get the head's version, though the index now has a newer one.
        index.add("indexed", "2.0")
        cluster.add_node()
        notebook.run("import time\nwhile len(ray.nodes()) < 3: time.sleep(0.1)")
        modules = "[__import__(name) for name in ('indexed', 'sent', 'later')]"
        assert on_each_node(notebook, f"[m.VERSION for m in {modules}]") == [["1.0"] * 3] * 3
        assert len(set(on_each_node(notebook, "__import__('later').__file__"))) == 3
        size = "len(__import__('os').environ['PIP_INDEX_URL'])"
        assert on_each_node(notebook, size) == [len(url)] * 3

        cell = notebook.start(
            f"import getpass\nword = getpass.getpass()\nprint({marker!r})", allow_stdin=True
        )
        notebook.client.get_stdin_msg(timeout=60)
        notebook.client.input(typed)
        assert marker in notebook.finish(cell).stdout
        assert notebook.evaluate("word") == typed
        notebook.run(f"import os\nos.write(2, b'{marker}\\n')")
        hidden = (marker, typed, password, cluster.token)
        assert list(cluster.log_folder.glob("*.frames"))
        assert cluster.files_holding(*hidden) == []
        outputs += [
            notebook.run(f"%{magic}") for magic in ("status", "stop_session", "session_logs")
        ]

    cluster.assert_clean()
    assert cluster.files_holding(*hidden) == []
    records = [p for p in Path(os.environ["XDG_STATE_HOME"]).rglob("*") if p.is_file()]
    texts = [cluster.get("/api/jobs/").text, *(str(each.messages) for each in outputs)]
    texts += [path.read_text(errors="replace") for path in records]
    assert not [text for text in texts if password in text or cluster.token in text]


@pytest.mark.soak
def test_the_largest_arguments_reach_workers_and_sigterm_ends_the_job(cluster, tmp_path):
    quotes = '"' * (MAX_CLUSTER_BYTES // 2 - 10)  # each takes two bytes in JSON
    with Notebook(tmp_path, cluster.variables) as notebook:
        notebook.run(f"%%configure\n{json.dumps({'--large': quotes})}")
        notebook.run("import os")
        assert set(on_each_node(notebook, "len(os.environ['large'])")) == {len(quotes)}
        wanted = session_id(notebook)
        os.kill(notebook.pid, signal.SIGTERM)
        wait_until(lambda: summary_of(cluster, wanted)["ended"], 60)
    assert summary_of(cluster, wanted)["state"] == "STOPPED"


def test_a_restarted_head_is_a_lost_session(cluster, tmp_path):
    """It ends the cluster, so it comes last."""
    with Notebook(tmp_path, cluster.variables) as notebook:
        cell = notebook.start("import time\nprint('begun')\ntime.sleep(600)")
        notebook.wait_for(lambda: "begun" in cell.stdout, result=cell)
        cluster.close()
        with stock_cluster(tmp_path / "again", nodes=1, token=cluster.token, port=cluster.port):
            assert notebook.finish(cell).ename == "SessionLostError"
    assert "head was restarted" in cell.evalue
