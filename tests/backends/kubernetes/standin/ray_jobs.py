"""What KubeRay does for a RayJob in HTTPMode: rayjob_controller.go, `Reconcile`."""

import base64
import json
import re
import secrets
import time
from datetime import datetime

from tests.backends.kubernetes.network import ask_pod
from tests.backends.kubernetes.objects import owned_by

_FINALIZER = "ray.io/rayjob-finalizer"


def reconcile_job(objects, job):
    metadata, spec, status = job["metadata"], job["spec"], dict(job.get("status", {}))
    phase = status.get("jobDeploymentStatus", "")
    assert spec["submissionMode"] == "HTTPMode"
    if "deletionTimestamp" in metadata:
        if status.get("jobStatus") == "RUNNING":
            _ask_ray(objects, status, f"{status['jobId']}/stop", {"": ""})
        objects.patch("rayjobs", metadata["name"], {"metadata": {"finalizers": None}})
        return
    if fault := _invalid(job):
        status.update(jobDeploymentStatus="ValidationFailed", reason="ValidationFailed")
        status["message"] = fault
    elif not phase and _FINALIZER not in metadata.get("finalizers", []):
        objects.patch("rayjobs", metadata["name"], {"metadata": {"finalizers": [_FINALIZER]}})
    elif not phase:  # initRayJobStatusIfNeed
        name = f"{metadata['name']}-{secrets.token_hex(3)[:5]}"
        status.update(jobId=name, rayClusterName=name, startTime=_now())
        status["jobDeploymentStatus"] = "Initializing"
    elif phase in ("Initializing", "Running"):
        status.update(_suspension(spec) or _missed_deadline(spec, status) or _advance(objects, job))
    elif phase == "Suspending" and not _delete_cluster(objects, status):
        status = {"jobDeploymentStatus": "Suspended"}
    elif phase == "Suspended" and not spec.get("suspend"):
        status = {}
    elif phase in ("Complete", "Failed") and spec.get("shutdownAfterJobFinishes"):
        _delete_cluster(objects, status)  # handleShutdownAfterJobFinishes
    if status.get("jobDeploymentStatus") in ("Complete", "Failed"):  # updateRayJobStatus
        status.setdefault("endTime", _now())
    objects.set_status("rayjobs", job, status)


def _invalid(job):
    """utils/validation.go: ValidateRayJobMetadata and ValidateRayClusterSpec."""
    cluster = job["spec"]["rayClusterSpec"]
    if not re.fullmatch("[a-z]([-a-z0-9]{0,45}[a-z0-9])?", job["metadata"]["name"]):
        return "RayJob name should be a valid DNS1035 label"
    if tuple(map(int, cluster.get("rayVersion", "0").split("."))) < (2, 52):
        return "authOptions.mode is 'token' but minimum Ray version is 2.52.0"
    if any(group["minReplicas"] > group["maxReplicas"] for group in cluster["workerGroupSpecs"]):
        return "worker group has minReplicas greater than maxReplicas"
    return ""


def _suspension(spec):
    """updateStatusToSuspendingIfNeeded"""
    return {"jobDeploymentStatus": "Suspending"} if spec.get("suspend") else {}


def _missed_deadline(spec, status):
    """checkActiveDeadlineAndUpdateStatusIfNeeded, checkPreRunningDeadlineAndUpdateStatusIfNeeded"""
    began = datetime.fromisoformat(status["startTime"].replace("Z", "+00:00")).timestamp()
    deadlines = {"DeadlineExceeded": spec["activeDeadlineSeconds"]}
    if status["jobDeploymentStatus"] == "Initializing":
        deadlines["PreRunningDeadlineExceeded"] = spec["preRunningDeadlineSeconds"]
    for reason, seconds in deadlines.items():
        if time.time() >= began + seconds:
            return {"jobDeploymentStatus": "Failed", "reason": reason}
    return {}


def _advance(objects, job):
    status = job["status"]
    cluster = objects.find("rayclusters", status["rayClusterName"]) or _new_cluster(objects, job)
    change = {"rayClusterStatus": cluster.get("status", {})}
    if status["jobDeploymentStatus"] == "Initializing":
        is_ready = change["rayClusterStatus"].get("state") == "ready"
        return {**change, "jobDeploymentStatus": "Running" if is_ready else "Initializing"}
    # RayJobDefaultRequeueDuration is three seconds, and asking Ray costs the head some CPU.
    if status.get("jobStatus") == "RUNNING" and time.time() % 2 > 0.4:
        return change
    code, text = _ask_ray(objects, status, status["jobId"])
    if code == 404:  # reconcileHTTPModeJobNotFound, ConvertRayJobToReq
        request = {"entrypoint": job["spec"]["entrypoint"], "submission_id": status["jobId"]}
        _ask_ray(objects, status, "", request)
    if code != 200:
        return change
    seen = json.loads(text)
    change.update(jobStatus=seen["status"], message=seen.get("message") or "")
    if seen["status"] == "FAILED":
        change.update(jobDeploymentStatus="Failed", reason="AppFailed")
    elif seen["status"] in ("SUCCEEDED", "STOPPED"):
        change["jobDeploymentStatus"] = "Complete"
    return change


def _new_cluster(objects, job):
    """constructRayClusterForRayJob"""
    metadata = {key: job["metadata"][key] for key in ("labels", "annotations")}
    metadata.update(name=job["status"]["rayClusterName"], ownerReferences=owned_by(job, "RayJob"))
    cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata}
    return objects.create("rayclusters", {**cluster, "spec": job["spec"]["rayClusterSpec"]})


def _delete_cluster(objects, status):
    """deleteClusterResources. Returns whether there was one."""
    if cluster := objects.find("rayclusters", status["rayClusterName"]):
        objects.delete("rayclusters", status["rayClusterName"])
    return bool(cluster)


def _ask_ray(objects, status, path, body=None):
    """utils/util.go, GetRayDashboardClientFunc: the token comes from the cluster's Secret."""
    secret = objects.find("secrets", status["rayClusterName"])
    address = status.get("rayClusterStatus", {}).get("head", {}).get("podIP")
    if not secret or not address:
        return 0, ""
    token = base64.b64decode(secret["data"]["auth_token"]).decode()
    return ask_pod(address, 8265, f"/api/jobs/{path}", token, body)


def _now():
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
