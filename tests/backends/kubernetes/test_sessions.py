"""Sessions on clusters that were made for them, through real Ray in pods."""

import base64
import json
import re

import pytest

from tests.backends.jobs.cells import glue_ray, session_id
from tests.backends.jobs.cluster import ROOT
from tests.backends.jobs.test_namespaces import code_of
from tests.backends.kubernetes import credential_plugin, network
from tests.support.notebook import Notebook, cell_text, run_nbconvert, wait_until

pytestmark = pytest.mark.full

ONE_POD = {"GLUE_RAY_NUMBER_OF_WORKERS": "1"}


def test_a_kept_session_is_closed_to_others_and_found_from_another_machine(namespace, tmp_path):
    # The first machine keeps its note of the session, which other tests must not find.
    variables = {**namespace.variables, **ONE_POD, "XDG_STATE_HOME": str(tmp_path / "machine")}
    with Notebook(tmp_path, variables) as first:
        first.run('%%tags\n{"team": "vision", "cost centre": "a/b", "api_key": "hunter2"}')
        started = first.run("%keep_session\nanswer = 42\nopen('model.txt', 'w').close()")
        steps = json.dumps(started.of_type("update_display_data"))
        assert "Ray is starting" in steps
        ours, status = session_id(first), first.run("%status").text
    (head,), (job,) = namespace.pod_names("head"), namespace.ray_jobs()
    assert f"{head} (ready)" in status
    assert re.search(r"\d\.\d\d CPU hours, 0.00 GPU hours", status)
    assert job["metadata"]["labels"]["team"] == "vision"

    secret = namespace.objects.get("secrets", job["status"]["rayClusterName"])
    token = base64.b64decode(secret["data"]["auth_token"]).decode()
    path = f"/api/v1/namespaces/{namespace.name}/pods/{head}:8265/proxy/api/jobs/"
    assert namespace.objects.api.send("GET", path, (10, 30)).status_code == 401

    elsewhere = {**variables, "XDG_STATE_HOME": str(tmp_path / "other-machine")}
    (listed,) = glue_ray(elsewhere, "sessions")
    assert (listed["session_id"], listed["state"]) == (ours, "RUNNING")
    assert listed["tags"] == {"team": "vision", "cost centre": "a/b", "api_key": "****"}
    with Notebook(tmp_path, elsewhere) as second:
        assert ours in second.run("%list_sessions").text
        second.run(f"%reconnect {ours[:8]}")
        assert second.run("answer").value == "42"
        logs = second.run("%session_logs all").text
        stopped = second.run("%stop_session").text
    assert "go with the head's pod" in stopped
    assert "model.txt" in stopped
    namespace.assert_clean()
    assert namespace.ray_jobs() == []
    for seen in (json.dumps(job), steps, status, logs, stopped):
        assert token not in seen
        assert "hunter2" not in seen


def test_behind_a_firewall_a_session_outlives_its_logins_but_not_its_notebook(
    namespace, kubernetes, tmp_path
):
    kubeconfig = credential_plugin.write_kubeconfig(kubernetes.plane, namespace, tmp_path)
    variables = {**namespace.variables, **ONE_POD, "KUBECONFIG": str(kubeconfig)}

    def is_refused(token):
        path = kubernetes.plane.write_kubeconfig(tmp_path / "lapsed", {"token": token})
        return not glue_ray({**variables, "KUBECONFIG": str(path)}, "doctor")[0]["ok"]

    with network.firewall_before_the_pods(), Notebook(tmp_path, variables) as notebook:
        started = notebook.run("%idle_timeout 0.3\nimport time\nanswer = 42")
        assert "Using a port-forward" in json.dumps(started.of_type("update_display_data"))
        notebook.run("%%local\nblob = bytes(range(256)) * 20_000")
        notebook.run("%push blob")
        assert notebook.run("len(blob), blob[-1]").value == "(5120000, 255)"

        issued = (tmp_path / "issued").read_text
        before = issued().split()

        def renewed():
            assert notebook.run("time.sleep(0.5); answer").value == "42"
            return len(issued().split()) >= len(before) + 3 and is_refused(before[-1])

        wait_until(renewed, 90, "three renewals, and the end of the token before them")
        ours = session_id(notebook)
        notebook.manager.shutdown_kernel(now=True)
        assert namespace.pod_names("head")
        namespace.assert_clean(150)
    (listed,) = glue_ray(namespace.variables, "sessions")
    assert (listed["session_id"], listed["state"]) == (ours, "STOPPED")
    assert "%idle_timeout" in listed["reason"]


def test_the_distributed_example_trains_on_a_pod_that_the_autoscaler_adds(
    namespace, kubernetes, tmp_path
):
    *example, _ = code_of(ROOT / "example_notebooks/distributed.ipynb")
    with Notebook(tmp_path, namespace.variables) as notebook:
        for cell in example:
            notebook.run(cell, 400)
        hosts = notebook.run("%%distributed\nimport socket\nprint(socket.gethostname())").text
        (head,), (worker,), (job,) = (
            namespace.pod_names("head"),
            namespace.pod_names("worker"),
            namespace.ray_jobs(),
        )
        assert job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"] == 0
        assert head in hosts
        assert worker in hosts

        sandboxes = kubernetes.standin.kubelet.sandboxes
        running = notebook.start("print('begun', flush=True); import time; time.sleep(600)")
        notebook.wait_for(lambda: running.stdout, 60, running)
        sandboxes[worker].kill_for_memory()
        notebook.wait_for(lambda: f"{worker} was killed for using" in running.stderr, 60, running)
        sandboxes[head].kill_for_memory()
        said = notebook.finish(running).evalue
        assert f"ended because the head pod {head} was killed for using more than 8Gi" in said
        namespace.assert_clean()


@pytest.mark.soak
def test_the_aws_sample_runs_unedited(namespace, shared, tmp_path):
    sample = shared / "acceptance/glue_tensorflow_ray.ipynb"
    executed = run_nbconvert(sample, tmp_path, namespace.variables)
    shown = "".join(cell_text(cell) for cell in executed.cells if cell.cell_type == "code")
    assert "'training_iteration': 4" in shown
    assert "on Kubernetes" in shown
    namespace.assert_clean()


@pytest.mark.soak
def test_an_image_whose_ray_lets_anyone_in_is_refused(namespace, kubernetes, tmp_path):
    assert kubernetes.standin
    with Notebook(tmp_path, {**namespace.variables, **ONE_POD}) as notebook:
        said = notebook.fail("%kubernetes_image example.invalid/open\n1").evalue
    assert "lets in those who have no token" in said
    namespace.assert_clean()


@pytest.mark.soak
def test_a_login_that_lapses_in_a_session_is_named_and_loses_nothing(
    namespace, kubernetes, tmp_path
):
    kubeconfig = credential_plugin.write_kubeconfig(kubernetes.plane, namespace, tmp_path)
    variables = {**namespace.variables, **ONE_POD, "KUBECONFIG": str(kubeconfig)}
    with Notebook(tmp_path, variables) as notebook:
        notebook.run("import time\nanswer = 42")
        (tmp_path / "logged-out").touch()
        said = notebook.fail("time.sleep(40)").evalue
        assert "The SSO session" in said
        assert "may still be running" in said
        (tmp_path / "logged-out").unlink()
        assert notebook.run("answer").value == "42"
        assert len(namespace.ray_jobs()) == 1
    namespace.assert_clean()
