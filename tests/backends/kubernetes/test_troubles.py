"""Starts that go wrong before Ray runs, through a real kernel and a real control plane."""

import json

import pytest

from tests.backends.jobs.cells import glue_ray
from tests.backends.kubernetes import credential_plugin
from tests.backends.kubernetes.standin.kubelet import ENDLESS_PULL
from tests.support.certificates import make_certificate
from tests.support.notebook import Notebook, wait_until

pytestmark = [pytest.mark.full, pytest.mark.no_ray]

ASLEEP = "example.invalid/asleep"
_SPEC = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties"


@pytest.fixture(scope="module")
def _kernel(kubernetes, tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("notebook")) as notebook:
        yield notebook


@pytest.fixture
def notebook(_kernel, namespace):
    """With an image in which Ray never starts. Nothing may be left when the test ends."""

    def use(**variables):
        _kernel.run(f"%%local\nimport os\nos.environ.update({variables!r})")

    use(**namespace.variables, GLUE_RAY_KUBERNETES_IMAGE=ASLEEP, GLUE_RAY_START_TIMEOUT="10")
    use(GLUE_RAY_KUBERNETES_OVERLAY="", GLUE_RAY_KUBERNETES_QUEUE="", GLUE_RAY_MIN_WORKERS="")
    use(GLUE_RAY_KUBERNETES_SERVICE_ACCOUNT="")
    _kernel.use = use
    yield _kernel
    namespace.assert_clean()


def start_until(notebook, shown):
    result = notebook.start("1")
    notebook.wait_for(lambda: shown in result.text or result.idle, 60, result)
    assert shown in result.text
    return result


def interrupt(notebook, result):
    notebook.interrupt()
    assert notebook.finish(result).ename == "KeyboardInterrupt"


def overlay(notebook, folder, body):
    (folder / "overlay.yaml").write_text(json.dumps(body))
    notebook.use(GLUE_RAY_KUBERNETES_OVERLAY=str(folder / "overlay.yaml"))


def test_no_room_is_said_at_once_and_again_when_time_is_up(notebook):
    notebook.use(GLUE_RAY_WORKER_TYPE="cpu=2,memory=4Gi,gpu=1")
    result = start_until(notebook, "Insufficient nvidia.com/gpu")
    assert "smaller %worker_type" in result.stderr
    assert not result.idle, "machines may yet be added"
    interrupt(notebook, result)

    notebook.use(GLUE_RAY_START_TIMEOUT="0.08")
    said = notebook.fail("1").evalue
    assert "not ready after 0.08 minutes, because no machine has room" in said
    assert "nvidia.com/gpu=1" in said


def test_an_exceeded_quota(notebook, namespace):
    quota = {"metadata": {"name": "small"}, "spec": {"hard": {"requests.cpu": "2"}}}
    namespace.objects.create("resourcequotas", quota)
    wait_until(lambda: namespace.objects.get("resourcequotas", "small")["status"].get("used"), 60)
    said = notebook.fail("1").evalue
    assert "quota has no room for a pod: exceeded quota: small, requested: requests.cpu" in said
    assert "larger quota" in said


def test_a_missing_service_account(notebook):
    notebook.use(GLUE_RAY_KUBERNETES_SERVICE_ACCOUNT="trainer")
    said = notebook.fail("1").evalue
    assert 'serviceaccount "trainer" not found' in said
    assert "%kubernetes_service_account" in said


def test_a_bad_image(notebook):
    notebook.use(GLUE_RAY_KUBERNETES_IMAGE="example.invalid/mistyped:1")
    said = notebook.fail("1").evalue
    assert "the image example.invalid/mistyped:1 cannot be pulled" in said
    assert "%kubernetes_image" in said


@pytest.mark.parametrize("fewest", ["1", "2"], ids=["replaced", "restarted"])
def test_an_image_without_ray(notebook, fewest):
    notebook.use(GLUE_RAY_KUBERNETES_IMAGE="example.invalid/without-ray")
    notebook.use(GLUE_RAY_MIN_WORKERS=fewest)
    said = notebook.fail("1").evalue
    assert "Ray exited with code 127 in the head pod" in said
    assert "ray: command not found" in said


def test_a_pod_killed_for_memory(notebook, namespace, kubernetes):
    result = start_until(notebook, "Ray is starting (0 of 1 pods ready)")
    (head,) = namespace.pod_names("head")
    kubernetes.standin.kubelet.sandboxes[head].kill_for_memory()
    said = notebook.finish(result).evalue
    assert f"the head pod {head} was killed for using more than 8Gi of memory" in said
    assert "%worker_type" in said


def test_a_start_shows_the_queue_and_the_pull(notebook, namespace, kubernetes):
    notebook.use(GLUE_RAY_KUBERNETES_IMAGE=ENDLESS_PULL, GLUE_RAY_KUBERNETES_QUEUE="research")
    kubernetes.standin.unwatched.add(namespace.name)
    result = start_until(notebook, "Waiting for KubeRay")
    (job,) = namespace.ray_jobs()
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"

    # This is all that Kueue does to a RayJob.
    namespace.objects.patch("rayjobs", job["metadata"]["name"], {"spec": {"suspend": True}})
    kubernetes.standin.unwatched.remove(namespace.name)
    notebook.wait_for(lambda: "Queued: waiting for Kueue" in result.text, 60, result)
    assert [each["state"] for each in glue_ray(namespace.variables, "sessions")] == ["QUEUED"]
    namespace.objects.patch("rayjobs", job["metadata"]["name"], {"spec": {"suspend": False}})
    notebook.wait_for(lambda: f"Pulling the image {ENDLESS_PULL}" in result.text, 60, result)
    interrupt(notebook, result)


def test_an_operator_that_does_not_run(notebook, namespace, kubernetes):
    kubernetes.standin.unwatched.add(namespace.name)
    notebook.use(GLUE_RAY_START_TIMEOUT="0.02")
    assert "no operator has picked up" in notebook.fail("1").evalue


def test_an_old_operator_that_drops_the_token_is_refused(notebook, namespace):
    result = start_until(notebook, "Ray is starting")
    (job,) = namespace.ray_jobs()
    dropped = {"spec": {"rayClusterSpec": {"authOptions": None}}}
    namespace.objects.patch("rayjobs", job["metadata"]["name"], dropped)
    assert "KubeRay 1.6 or later" in notebook.finish(result).evalue


def test_a_missing_right_is_named_before_anything_is_made(notebook, namespace):
    change = [{"op": "replace", "path": "/rules/0/verbs", "value": ["create", "get", "list"]}]
    namespace.objects.patch("roles", "glue-ray-user", change)
    wait_until(lambda: not glue_ray(namespace.variables, "doctor")[-2]["ok"])
    said = notebook.fail("1").evalue
    assert f"In namespace {namespace.name}, Kubernetes does not let you delete rayjobs." in said
    assert "token" not in said
    assert namespace.ray_jobs() == []


def test_a_403_is_not_blamed_on_the_token(namespace):
    variables = {**namespace.variables, "GLUE_RAY_KUBERNETES_NAMESPACE": "default"}
    said = glue_ray(variables, "sessions")["error"]["message"]
    assert 'cannot list resource "rayjobs"' in said
    assert "bind you to the Role" in said
    assert "token" not in said.lower()


def test_an_expired_login(notebook, namespace, kubernetes, tmp_path):
    path = kubernetes.plane.write_kubeconfig(tmp_path / "old", {"token": "lapsed-token"})
    notebook.use(KUBECONFIG=str(path))
    failed = notebook.fail("1")
    assert (
        "does not accept the login of context test: it has expired. Log in again" in failed.evalue
    )
    assert "lapsed-token" not in failed.text

    path = credential_plugin.write_kubeconfig(kubernetes.plane, namespace, tmp_path)
    (tmp_path / "logged-out").touch()
    notebook.use(KUBECONFIG=str(path))
    failed = notebook.fail("1")
    assert "plugin failed (exec: process returned 1. The SSO session" in failed.evalue
    assert not failed.stderr


def test_tls_is_always_checked(notebook, kubernetes, tmp_path):
    stranger = make_certificate(tmp_path).authority
    for cluster, said in (
        ({"certificate-authority": stranger}, "is not trusted"),
        ({"tls-server-name": "another.example"}, "is not trusted"),
        ({"insecure-skip-tls-verify": True}, "remove insecure-skip-tls-verify"),
        ({"tls-server-name": "kubernetes.default"}, "it has expired"),
    ):
        path = kubernetes.plane.write_kubeconfig(tmp_path / "config", {"token": "x"}, **cluster)
        notebook.use(KUBECONFIG=str(path))
        assert said in notebook.fail("1").evalue


def test_a_mistyped_field_in_the_overlay(notebook, tmp_path):
    head = {"template": {"spec": {"toleration": []}}}
    overlay(notebook, tmp_path, {"spec": {"rayClusterSpec": {"headGroupSpec": head}}})
    said = notebook.fail("1").evalue
    assert 'unknown field "spec.rayClusterSpec.headGroupSpec.template.spec.toleration"' in said
    assert "%kubernetes_overlay" in said


def test_a_cluster_that_kuberay_finds_invalid(notebook, tmp_path):
    groups = [{"groupName": "workers", "minReplicas": 9}]
    overlay(notebook, tmp_path, {"spec": {"rayClusterSpec": {"workerGroupSpecs": groups}}})
    assert "KubeRay refused its RayJob: worker group has" in notebook.fail("1").evalue


def test_doctor_and_the_manifest_create_nothing(notebook, namespace):
    findings = glue_ray(namespace.variables, "doctor", "--cluster", "kubernetes")
    assert [(each["check"], each["ok"]) for each in findings[:4]] == [
        (check, True) for check in ("login", "KubeRay", "rights", "version and manifest")
    ]
    assert "kind: RayJob" in notebook.run("%kubernetes_manifest").stdout
    assert namespace.ray_jobs() == []


def test_definitions_that_are_too_old_or_missing(notebook, namespace, kubernetes):
    def after(kinds, patch, content):
        for kind in kinds:
            kubernetes.plane.admin.patch("customresourcedefinitions", f"{kind}.ray.io", [patch])
        wait_until(lambda: glue_ray(namespace.variables, "doctor")[-2]["ok"] == content, 60)

    field, aside = f"{_SPEC}/rayClusterSpec/properties/authOptions", f"{_SPEC}/aside"
    served = {"op": "replace", "path": "/spec/versions/0/served"}
    for kinds, change, undo, said in (
        (
            ["rayjobs"],
            {"op": "move", "from": field, "path": aside},
            {"op": "move", "from": aside, "path": field},
            "Sessions need KubeRay 1.6 or later",
        ),
        (
            ["rayjobs", "rayclusters"],
            {**served, "value": False},
            {**served, "value": True},
            "KubeRay is not installed",
        ),
    ):
        try:
            after(kinds, change, False)
            assert said in notebook.fail("1").evalue
        finally:
            after(kinds, undo, True)
