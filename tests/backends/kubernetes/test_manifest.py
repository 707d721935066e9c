"""From settings, an overlay and a kubeconfig to what is sent. Needs no cluster."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from glue_ray_magics.backends import backend_for
from glue_ray_magics.backends.kubernetes.manifest import TESTED_RAY
from glue_ray_magics.backends.kubernetes.preview import manifest_text
from glue_ray_magics.backends.kubernetes.usage import describe_hours
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.settings.settings import Settings
from glue_ray_magics.settings.worker_sizes import WorkerSize
from tests.backends.jobs.cluster import ROOT

pytestmark = pytest.mark.no_ray


def manifest(**given):
    settings = Settings({})
    settings.configure(given)
    return yaml.safe_load(manifest_text(settings))


def groups(**given):
    cluster = manifest(**given)["spec"]["rayClusterSpec"]
    return cluster, cluster["headGroupSpec"], cluster["workerGroupSpecs"][0]


def ray_container(group):
    return group["template"]["spec"]["containers"][0]


@pytest.fixture
def overlay(tmp_path):
    def write(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "overlay.yaml").write_bytes(data)
        return {"kubernetes_overlay": str(tmp_path / "overlay.yaml")}

    return write


def in_cluster(**fields):
    return {"spec": {"rayClusterSpec": fields}}


def in_head(**container):
    pod = {"containers": [{"name": "ray", **container}]}
    return in_cluster(headGroupSpec={"template": {"spec": pod}})


def test_the_default_image_has_the_ray_that_is_locked():
    assert f"\nray=={TESTED_RAY} " in (ROOT / "requirements/dev.txt").read_text()
    assert ray_container(groups()[1])["image"] == f"rayproject/ray:{TESTED_RAY}-py311"


@pytest.mark.parametrize(
    ("given", "counts", "autoscales"),
    [
        ({}, (0, 0, 1), True),
        ({"number_of_workers": 1}, (0, 0, 0), False),
        ({"number_of_workers": 500, "min_workers": 3}, (2, 2, 499), True),
        ({"min_workers": 5}, (4, 4, 4), False),
        ({"min_workers": 0}, (0, 0, 1), True),
    ],
)
def test_the_bounds_include_the_head(given, counts, autoscales):
    cluster, _, workers = groups(**given)
    assert (workers["replicas"], workers["minReplicas"], workers["maxReplicas"]) == counts
    assert cluster.get("enableInTreeAutoscaling", False) is autoscales


@pytest.mark.parametrize(
    ("typed", "limits"),
    [
        ("z.2x", {"cpu": "8", "memory": "64Gi"}),
        ("R.4X", {"cpu": "16", "memory": "128Gi"}),
        ("cpu=4,memory=16Gi,gpu=1", {"cpu": "4", "memory": "16Gi", "nvidia.com/gpu": "1"}),
        ("Memory: 1.5 GiB; CPUs: 2", {"cpu": "2", "memory": "1536Mi"}),
        ("cpu=1 mem=4GB gpu=0", {"cpu": "1", "memory": "3814Mi"}),
    ],
)
def test_sizes(typed, limits):
    for group in groups(worker_type=typed)[1:]:
        assert ray_container(group)["resources"] == {"requests": limits, "limits": limits}
        assert ray_container(group)["image"].endswith("-gpu") == ("nvidia.com/gpu" in limits)


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("Z.3X", "a size such as"),
        ("cpu=4", "both cpu and memory"),
        ("cpu=4,memory=16", "unit"),
        ("cpu=500m,memory=4Gi", "whole numbers"),
        ("cpu=1,memory=100Mi", "at least 1Gi"),
        ("cpu=1,cpu=2,memory=4Gi", "a size such as"),
        ("cpu=1,memory=4Gi,tpu=1", "a size such as"),
    ],
)
def test_sizes_that_are_refused(typed, said):
    with pytest.raises(SettingError, match=said):
        manifest(worker_type=typed)


@given(st.integers(1, 999), st.integers(1024, 9_999_999), st.integers(0, 16))
def test_a_size_reads_back_as_it_is_shown(cpus, mebibytes, gpus):
    size = WorkerSize(cpus, mebibytes, gpus)
    assert WorkerSize.of(str(size)) == size


@given(st.text("cpumemorygiGB=:, .0149"))
def test_any_text_is_a_size_or_a_setting_error(text):
    settings = Settings({})
    try:
        settings.assign("worker_type", text)
    except SettingError:
        return
    assert WorkerSize.of(settings["worker_type"]).cpus >= 1


def test_object_memory_account_queue_and_deadlines():
    given = {"object_memory_worker": 25, "kubernetes_service_account": "s3-reader"}
    _, head, workers = groups(**given)
    assert (head["rayStartParams"], workers["rayStartParams"]) == (
        {},
        {"object-store-memory": str(16 * 2**30)},
    )
    assert workers["template"]["spec"]["serviceAccountName"] == "s3-reader"
    job = manifest(kubernetes_queue="gpus", timeout=60, start_timeout=2)
    assert job["metadata"]["annotations"]["kueue.x-k8s.io/elastic-job"] == "true"
    assert job["spec"]["preRunningDeadlineSeconds"] == 120
    assert job["spec"]["activeDeadlineSeconds"] == (60 + 2 + 5) * 60
    with pytest.raises(SettingError, match="object store needs 75"):
        manifest(worker_type="cpu=1,memory=1Gi", object_memory_head=5)


def test_only_rays_own_tags_are_read_as_its_version():
    assert groups(kubernetes_image="example.invalid/ray:2.53.0-py312")[0]["rayVersion"] == "2.53.0"
    assert groups(kubernetes_image="example.invalid/trainer:1.0.3")[0]["rayVersion"] == TESTED_RAY
    with pytest.raises(SettingError, match=r"Ray 2\.52 or later"):
        manifest(kubernetes_image="rayproject/ray:2.46.0")


def test_secrets_stay_out_of_the_manifest(overlay):
    given = overlay(in_head(env=[{"name": "DB_PASSWORD", "value": "hunter1"}]))
    given |= {"--api_token": "hunter2", "tags": {"secret": "hunter3"}}
    given["additional_python_modules"] = "https://me:hunter4@example.invalid/a.whl"
    assert "hunter" not in json.dumps(manifest(**given))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_overlay_merges_by_name_however_it_was_saved(overlay, encoding):
    text = """---
    metadata: {annotations: {owner: Zoë, until: 2027-01-01}}

    spec:
      rayClusterSpec:
        headGroupSpec:
          template:
            spec:
              containers:
                - {name: logger, image: logger}
                - name: ray
                  resources: {limits: {cpu: null}}
                  ports: [{name: metrics, containerPort: 8080}]
    """
    given = overlay(text.replace("\n", "\r\n").encode(encoding))
    annotations = manifest(**given)["metadata"]["annotations"]
    assert (annotations["owner"], annotations["until"]) == ("Zoë", "2027-01-01")
    ray, logger = groups(**given)[1]["template"]["spec"]["containers"]
    assert logger == {"name": "logger", "image": "logger"}
    assert ray["resources"]["limits"] == {"memory": "64Gi"}
    assert [port["name"] for port in ray["ports"]] == ["gcs-server", "dashboard", "metrics"]


_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (in_cluster(authOptions=None), "changes spec.rayClusterSpec.authOptions"),
        (in_cluster(authOptions={"mode": "disabled"}), "changes spec.rayClusterSpec.authOptions"),
        (in_cluster(authOptions={"secretName": "ours"}), "changes spec.rayClusterSpec.authOptions"),
        (in_head(env=[{"name": "RAY_AUTH_MODE", "value": "disabled"}]), "names RAY_AUTH_MODE"),
        (in_cluster(headGroupSpec={"rayStartParams": {"dashboard-port": "1"}}), "dashboard-port"),
        ({"spec": {"shutdownAfterJobFinishes": False}}, "changes spec.shutdownAfterJobFinishes"),
        ({"spec": {"activeDeadlineSeconds": None}}, "changes spec.activeDeadlineSeconds"),
        ({"spec": {"ttlSecondsAfterFinished": 9999}}, "changes spec.ttlSecondsAfterFinished"),
        ({"spec": {"entrypoint": "sleep inf"}}, "changes spec.entrypoint"),
        ({"spec": None}, "changes spec"),
        ({"metadata": {"name": "mine"}}, "changes metadata.name"),
        ({"metadata": {"labels": {"app.kubernetes.io/managed-by": "helm"}}}, "managed-by"),
        ({"metadata": {"finalizers": ["keep"]}}, "changes metadata.finalizers"),
        ({"tolerations": [{"key": "gpu"}]}, "changes tolerations"),
        (in_cluster(headGroupSpec=None), "changes spec"),
        (in_cluster(workerGroupSpecs=None), "changes spec"),
        (in_cluster(workerGroupSpecs={"groupName": "workers"}), "give workerGroupSpecs a list"),
        (in_cluster(workerGroupSpecs=[{"groupName": "small"}]), "groupName: workers"),
        (in_head(name="ray-head", env=[]), "name: ray"),
        (b"- a\n- b", "one mapping"),
        (b"a: 1\n---\nb: 2", "one mapping"),
        (b"spec:\n\tpassword: hunter2", "not valid YAML in UTF-8 at line 2"),
        ("owner: Zoë".encode("cp1252"), "not valid YAML in UTF-8"),
        pytest.param(b"#" * 300_000, "larger than 256 KiB", id="large"),
        pytest.param(_BOMB.encode(), "more than 50000 values", id="aliases"),
    ],
)
def test_overlays_that_are_refused(overlay, content, said):
    with pytest.raises(SettingError, match=said) as refusal:
        manifest(**overlay(content))
    assert "hunter2" not in str(refusal.value)


def test_hours_count_nodes_that_have_left():
    nodes = [
        {"start_time_ms": 0, "end_time_ms": 0, "resources_total": {"CPU": 8}},
        {"start_time_ms": 0, "end_time_ms": 1_800_000, "resources_total": {"CPU": 4, "GPU": 1}},
    ]
    assert describe_hours(nodes, now=7200) == "18.00 CPU hours, 0.50 GPU hours"


def kubeconfig(path, name, **more):
    config = {
        "clusters": [{"name": name, "cluster": {"server": "https://127.0.0.1:1"}}],
        "contexts": [{"name": name, "context": {"cluster": name, "namespace": f"{name}-team"}}],
        "current-context": name,
    }
    path.write_text(yaml.safe_dump({**config, **more}))
    return str(path)


def backend(paths, **variables):
    return backend_for(
        Settings({"GLUE_RAY_CLUSTER": "kubernetes", "KUBECONFIG": paths, **variables})
    )


def test_the_context_is_the_one_that_kubectl_would_use(tmp_path):
    paths = ":".join(kubeconfig(tmp_path / name, name) for name in ("trial", "live"))
    assert backend(paths).place == "Kubernetes (trial, namespace trial-team)"
    chosen = backend(paths, GLUE_RAY_KUBERNETES_CONTEXT="live", GLUE_RAY_KUBERNETES_NAMESPACE="ml")
    assert chosen.place == "Kubernetes (live, namespace ml)"
    (finding,) = backend(paths, GLUE_RAY_KUBERNETES_CONTEXT="lvie").diagnose()
    assert (
        "no context lvie. Choose one with %kubernetes_context; it has trial, live" in finding.detail
    )


def test_a_broken_kubeconfig_is_named_and_not_quoted(tmp_path):
    (tmp_path / "bad").write_text("users:\n- user: {token: hunter2\nclusters: [")
    nameless = kubeconfig(tmp_path / "odd", "odd", contexts=[{"name": "odd", "token": "hunter2"}])
    for path, said in (
        (tmp_path / "none", "There is no kubeconfig"),
        (tmp_path / "bad", "not valid YAML at line"),
        (nameless, "cannot be used"),
    ):
        (finding,) = backend(str(path)).diagnose()
        assert not finding.ok
        assert said in finding.detail
        assert "hunter2" not in finding.detail


def test_settings_for_kubernetes_elsewhere_are_pointed_out():
    settings = Settings({"GLUE_RAY_KUBERNETES_QUEUE": "set-by-the-host"})
    settings.configure({"kubernetes_image": "mine", "worker_type": "G.1X"})
    assert [note.rpartition(": ")[2] for note in settings.notes_on_unused()] == [
        "%worker_type.",
        "%kubernetes_image.",
    ]
    settings.assign("cluster", "Kubernetes")
    assert settings.notes_on_unused() == []
