"""Creating and deleting RayJobs on a real API server, with no operator to act on them."""

import signal
import threading
import time

import pytest

from glue_ray_magics.backends import backend_for
from glue_ray_magics.backends.kubernetes import api as api_module
from glue_ray_magics.backends.kubernetes import login, marks
from glue_ray_magics.backends.kubernetes.api import Api
from glue_ray_magics.backends.kubernetes.manifest import ray_job_manifest
from glue_ray_magics.backends.kubernetes.ray_jobs import RayJobs
from glue_ray_magics.link.errors import NoSessionError, SessionStartError
from glue_ray_magics.settings.settings import Settings
from tests.backends.kubernetes.network import API_SERVER
from tests.support.manual import snippets

pytestmark = [pytest.mark.full, pytest.mark.no_ray]


class Deaf:
    def on_progress(self, step):
        pass

    on_notice = on_progress


@pytest.fixture
def settings(kubernetes, namespace, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    kubernetes.standin.unwatched.add(namespace.name)
    return Settings(namespace.variables)


@pytest.fixture
def jobs(settings, namespace):
    return RayJobs(Api(login.Login(None, settings.environment), namespace.name))


def manifest_for(settings, session_id):
    settings.assign("session_id", session_id)
    return ray_job_manifest(settings.to_spec([]), settings)


def finish(namespace, record, days_ago):
    ended = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - days_ago * 86400))
    status = {"jobDeploymentStatus": "Complete", "endTime": ended}
    namespace.objects.set_status("rayjobs", record.body, status)


def after_each_create(monkeypatch, act):
    send = api_module.send

    def sending(http, method, url, *more, **named):
        response = send(http, method, url, *more, **named)
        if method == "POST" and url.endswith("/rayjobs"):
            act(response)
        return response

    monkeypatch.setattr(api_module, "send", sending)


def test_a_lost_answer_makes_no_second_cluster(settings, jobs, namespace, monkeypatch):
    codes = []

    def lose_the_first(response):
        codes.append(response.status_code)
        if len(codes) == 1:
            raise TimeoutError

    after_each_create(monkeypatch, lose_the_first)
    record = jobs.create(manifest_for(settings, "once"))
    assert codes == [201, 409]
    assert [job["metadata"]["uid"] for job in namespace.ray_jobs()] == [record.uid]


def test_an_interrupt_in_the_create_call_deletes_what_it_made(settings, namespace, monkeypatch):
    codes = []

    def interrupt(response):
        codes.append(response.status_code)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.5)

    after_each_create(monkeypatch, interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            backend_for(settings).start(settings.to_spec([]), Deaf())
    finally:
        signal.signal(signal.SIGINT, before)
    assert codes == [201]
    assert namespace.ray_jobs() == []


def test_a_taken_id_is_refused_and_its_cluster_stays(settings, jobs, namespace):
    first = jobs.create(manifest_for(settings, "nightly"))
    with pytest.raises(SessionStartError, match="already a session nightly"):
        backend_for(settings).start(settings.to_spec([]), Deaf())
    assert jobs.again(first)

    finish(namespace, first, 0)
    second = jobs.create(manifest_for(settings, "nightly"))
    jobs.delete(first)
    assert jobs.again(second), "deleting the old one must not reach its successor"


def test_finished_records_do_not_pile_up_and_only_ours_go(settings, jobs, namespace):
    for days in (*(n / 10 for n in range(12)), 30):
        finish(namespace, jobs.create(manifest_for(settings, f"days-{days}")), days)
    jobs.create(manifest_for(settings, "running"))
    copied = manifest_for(settings, "copied")
    copied["metadata"]["name"] = "someones-copy"
    finish(namespace, jobs.create(copied), 30)
    foreign = manifest_for(settings, "foreign")
    del foreign["metadata"]["labels"][marks.MANAGED_BY]
    finish(namespace, jobs.create(foreign), 30)

    jobs.sweep()
    with pytest.raises(NoSessionError):
        backend_for(settings).stop("foreign")
    kept = {"running", "copied", "foreign", *(f"days-{n / 10}" for n in range(10))}
    left = namespace.objects.list("rayjobs")
    assert {job["metadata"]["annotations"][marks.SESSION_ANNOTATION] for job in left} == kept


def test_any_tags_and_ids_make_a_valid_manifest(settings, jobs):
    awkward = ["a b", "é", "-x", "x-", "a/b", "ray.io/cluster", "1", "k" * 64, "'\"\n", "true", "."]
    settings.assign("tags", {**dict(zip(awkward, reversed(awkward))), "team": "", "Env": "Dev_1"})
    for session_id in ("A_b#c/d.e", "#", "9" * 255):
        record = jobs.create(manifest_for(settings, session_id))
        assert (record.summary().session_id, record.summary().tags) == (session_id, settings.tags)
    assert record.body["metadata"]["labels"]["Env"] == "Dev_1"
    assert "ray.io/cluster" not in record.body["metadata"]["labels"]


def test_the_manuals_overlay_is_accepted(settings, jobs, tmp_path):
    (example,) = snippets("docs/kubernetes.md", "yaml")
    (tmp_path / "overlay.yaml").write_text(example)
    settings.assign("kubernetes_overlay", str(tmp_path / "overlay.yaml"))
    cluster = jobs.create(manifest_for(settings, "overlaid")).body["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        assert pod["tolerations"]
        assert pod["containers"][0]["volumeMounts"]
        assert pod["containers"][0]["image"].startswith("rayproject/ray:")


def test_inside_a_cluster_the_pods_account_is_used(kubernetes, namespace, tmp_path, monkeypatch):
    token = namespace.objects.create("serviceaccounts", {}, "notebook/token")["status"]["token"]
    authority = kubernetes.plane.authority.read_text()
    for name, text in (("token", token), ("ca.crt", authority), ("namespace", namespace.name)):
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(login, "_POD_ACCOUNT", tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    inside = {"KUBERNETES_SERVICE_HOST": API_SERVER, "KUBERNETES_SERVICE_PORT": "6443"}
    backend = backend_for(Settings({**namespace.variables, **inside, "KUBECONFIG": "/none"}))
    assert backend.place == f"Kubernetes (this cluster, namespace {namespace.name})"
    assert [finding.ok for finding in backend.diagnose()] == [True] * 4
