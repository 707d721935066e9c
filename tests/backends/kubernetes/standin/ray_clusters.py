"""What KubeRay does for a RayCluster: raycluster_controller.go, `rayClusterReconcile`."""

import copy
import secrets

from kubernetes.utils import parse_quantity

from glue_ray_magics.link.errors import ClusterError
from tests.backends.kubernetes.objects import owned_by


def reconcile_cluster(objects, cluster):
    name, spec = cluster["metadata"]["name"], cluster["spec"]
    if "status" not in cluster:
        _create_companions(objects, cluster)
    pods = objects.list("pods", f"ray.io/cluster={name}")
    conditions, wanted = [], 0
    try:
        for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
            wanted += _reconcile_group(objects, cluster, group, pods)
    except ClusterError as refusal:  # calculateStatus
        # Our client has wrapped the server's words in a sentence of its own.
        said = str(refusal).partition(": ")[2].partition(". Ask")[0]
        failure = {"type": "ReplicaFailure", "status": "True", "reason": "FailedCreatePod"}
        conditions = [{**failure, "message": said, "lastTransitionTime": "2000-01-01T00:00:00Z"}]
    status = {key: value for key, value in cluster.get("status", {}).items() if key != "conditions"}
    status.update({"conditions": conditions} if conditions else {}, observedGeneration=1)
    if not conditions and len(pods) == wanted and all(map(_is_ready, pods)):
        status["state"] = "ready"
    for pod in pods:  # updateHeadInfo
        if pod["metadata"]["labels"]["ray.io/node-type"] == "head" and "podIP" in pod["status"]:
            status["head"] = {"podIP": pod["status"]["podIP"]}
    objects.set_status("rayclusters", cluster, status)


def _create_companions(objects, cluster):
    name = cluster["metadata"]["name"]
    metadata = {"name": name, "ownerReferences": owned_by(cluster, "RayCluster")}
    companions = {}
    if cluster["spec"].get("authOptions", {}).get("mode") == "token":  # reconcileAuthSecret
        companions["secrets"] = {"stringData": {"auth_token": secrets.token_urlsafe(32)}}
    if cluster["spec"].get("enableInTreeAutoscaling"):  # common/rbac.go
        rules = [
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch", "patch"]},
            {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["get", "patch"]},
        ]
        account = {"kind": "ServiceAccount", "name": _heads_account(cluster)}
        binding = {"roleRef": {"kind": "Role", "name": name}, "subjects": [account]}
        companions.update(serviceaccounts={}, roles={"rules": rules}, rolebindings=binding)
    for kind, body in companions.items():
        if not objects.find(kind, name):
            objects.create(kind, {"metadata": metadata, **body})


def _heads_account(cluster):
    """GetHeadGroupServiceAccountName"""
    pod = cluster["spec"]["headGroupSpec"]["template"]["spec"]
    return pod.get("serviceAccountName") or cluster["metadata"]["name"]


def _reconcile_group(objects, cluster, group, pods):
    """reconcilePods. Returns how many pods the group should have."""
    name = group.get("groupName", "headgroup")
    members = [pod for pod in pods if pod["metadata"]["labels"]["ray.io/group"] == name]
    unwanted = group.get("scaleStrategy", {}).get("workersToDelete") or []
    for pod in members:  # shouldDeletePod
        has_ended = pod["status"]["phase"] in ("Failed", "Succeeded")
        if (has_ended or pod["metadata"]["name"] in unwanted) and not _is_leaving(pod):
            objects.delete("pods", pod["metadata"]["name"])
    # GetWorkerGroupDesiredReplicas
    wanted = min(
        max(group.get("replicas", 1), group.get("minReplicas", 1)), group.get("maxReplicas", 1)
    )
    for _ in range(wanted - len(members)):
        objects.create("pods", _build_pod(cluster, group, name))
    return wanted


def _build_pod(cluster, group, group_name):
    """common/pod.go: DefaultHeadPodTemplate, DefaultWorkerPodTemplate and BuildPod."""
    name, namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
    kind = "worker" if "groupName" in group else "head"
    pod = copy.deepcopy(group["template"])
    pod["metadata"].update(generateName=f"{name}-{kind}-")
    pod["metadata"]["ownerReferences"] = owned_by(cluster, "RayCluster")
    pod["metadata"]["labels"].update(
        {"ray.io/cluster": name, "ray.io/node-type": kind, "ray.io/group": group_name}
    )
    ray = pod["spec"]["containers"][0]
    head = "127.0.0.1" if kind == "head" else f"{name}-head-svc.{namespace}.svc.cluster.local"
    # setContainerEnvVars, SetContainerTokenAuthEnvVars
    own_name = {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}
    shared = _variables(RAY_CLUSTER_NAME=name, RAY_CLUSTER_NAMESPACE=namespace)
    if "authOptions" in cluster["spec"]:
        token = {"valueFrom": {"secretKeyRef": {"name": name, "key": "auth_token"}}}
        shared += [*_variables(RAY_AUTH_MODE="token"), {"name": "RAY_AUTH_TOKEN", **token}]
    ray["env"] = [*ray.get("env", []), *shared, {"name": "RAY_CLOUD_INSTANCE_ID", **own_name}]
    ray["env"] += _variables(RAY_ADDRESS=f"{head}:6379", RAY_NODE_TYPE_NAME=group_name)
    # setMissingRayStartParams, generateRayStartCommand
    limits = ray["resources"]["limits"]
    parameters = {"num-cpus": limits["cpu"], "memory": parse_quantity(limits["memory"])}
    parameters |= {"dashboard-host": "0.0.0.0"} if kind == "head" else {"address": f"{head}:6379"}
    parameters |= {"dashboard-agent-listen-port": 52365, **group["rayStartParams"]}
    command = "ray start --block" + (" --head" if kind == "head" else "")
    command += "".join(f" --{key}={value}" for key, value in parameters.items())
    if kind == "worker":  # in place of the init container wait-gcs-ready
        command = f"until (: >/dev/tcp/{head}/6379) 2>/dev/null; do sleep 0.3; done; {command}"
    if cluster["spec"].get("enableInTreeAutoscaling"):
        assert cluster["spec"]["autoscalerOptions"]["version"] == "v2"
        pod["spec"]["restartPolicy"] = "Never"
        if kind == "head":
            command += " --no-monitor"
            ray["env"] += _variables(RAY_enable_autoscaler_v2="true")  # setAutoscalerV2EnvVars
            pod["spec"]["serviceAccountName"] = _heads_account(cluster)
            variables = [*shared, {"name": "RAY_HEAD_POD_NAME", **own_name}]
            pod["spec"]["containers"].append(_autoscaler(cluster, ray["image"], variables))
    ray.update(command=["/bin/bash", "-c", "--"], args=[command])
    return pod


def _autoscaler(cluster, image, variables):
    """BuildAutoscalerContainer"""
    name, namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
    size = {"cpu": "500m", "memory": "512Mi"}
    return {
        "name": "autoscaler",
        "image": image,
        "env": variables,
        "resources": {"requests": size, "limits": size},
        "command": ["/bin/bash", "-c", "--"],
        "args": [f"ray kuberay-autoscaler --cluster-name {name} --cluster-namespace {namespace}"],
    }


def _variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def _is_leaving(pod):
    return "deletionTimestamp" in pod["metadata"]


def _is_ready(pod):
    """CheckAllPodsRunning"""
    conditions = pod["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
