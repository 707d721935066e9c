"""From a session's settings to its RayJob."""

from __future__ import annotations

import json
import math
import re
import secrets
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glue_ray_magics.backends.jobs.address import DASHBOARD_PORT
from glue_ray_magics.backends.jobs.job import job_id
from glue_ray_magics.backends.kubernetes import marks
from glue_ray_magics.backends.kubernetes.overlay import apply_overlay
from glue_ray_magics.common.redact import redact, redact_tags, redact_value
from glue_ray_magics.common.versions import version_of
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.link.frames import Json
from glue_ray_magics.link.spec import SessionSpec
from glue_ray_magics.settings.worker_sizes import WorkerSize

if TYPE_CHECKING:
    from glue_ray_magics.settings.settings import Settings

TESTED_RAY = "2.61.0"
_FIRST_RAY_WITH_TOKENS = (2, 52)
_RAYS_IMAGE = re.compile(r"(?:^|/)ray(?:-ml|-llm)?:(\d+\.\d+\.\d+)")
_SMALLEST_OBJECT_STORE = 75 * 2**20  # Ray's own limit
# The agent ends a session at %timeout, and says why. KubeRay's deadline is for one that hangs.
_DEADLINE_MARGIN_MINUTES = 5


def ray_job_manifest(spec: SessionSpec, settings: Settings) -> Json:
    """It holds none of the session's packages and variables, which can be secret."""
    tags = redact_tags(spec.tags)
    labels = {
        **marks.tag_labels(tags),
        marks.MANAGED_BY: marks.US,
        marks.RUN_LABEL: secrets.token_hex(8),
    }
    cluster = _cluster_spec(spec, settings, labels)
    annotations = {
        marks.FORMAT_ANNOTATION: marks.FORMAT_VERSION,
        marks.SESSION_ANNOTATION: spec.session_id,
        marks.TAGS_ANNOTATION: json.dumps(tags),
    }
    if queue := settings["kubernetes_queue"]:
        labels = {**labels, "kueue.x-k8s.io/queue-name": queue}
        if cluster.get("enableInTreeAutoscaling"):
            annotations["kueue.x-k8s.io/elastic-job"] = "true"
    start = settings["start_timeout"]
    lifetime = start + spec.timeout + _DEADLINE_MARGIN_MINUTES
    manifest = {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {
            "name": marks.ray_job_name(spec.session_id),
            "labels": labels,
            "annotations": annotations,
        },
        "spec": {
            # KubeRay submits the entrypoint itself, and again if the head is restarted.
            "submissionMode": "HTTPMode",
            "shutdownAfterJobFinishes": True,
            "preRunningDeadlineSeconds": math.ceil(start * 60),
            "activeDeadlineSeconds": math.ceil(lifetime * 60),
            "rayClusterSpec": cluster,
            "entrypoint": _watchdog_command(spec.session_id, start),
        },
    }
    overlay = settings["kubernetes_overlay"]
    return apply_overlay(manifest, Path(overlay)) if overlay else manifest


def masked(value: Any) -> Any:
    """A manifest as it may be shown. An overlay can hold passwords."""
    if isinstance(value, list):
        return [masked(each) for each in value]
    if not isinstance(value, dict):
        return redact(value) if isinstance(value, str) else value
    shown = {key: each if key == "entrypoint" else masked(each) for key, each in value.items()}
    if isinstance(value.get("value"), str):
        shown["value"] = redact_value(str(value.get("name", "")), value["value"])
    return shown


def _cluster_spec(spec: SessionSpec, settings: Settings, labels: dict[str, str]) -> Json:
    size = WorkerSize.of(settings["worker_type"])
    image = settings["kubernetes_image"] or (
        f"rayproject/ray:{TESTED_RAY}-py311{'-gpu' if size.gpus else ''}"
    )

    def group(object_memory: str, **container: object) -> Json:
        resources = {"cpu": str(size.cpus), "memory": size.memory}
        resources |= {"nvidia.com/gpu": str(size.gpus)} if size.gpus else {}
        ray = {
            "name": "ray",
            "image": image,
            "resources": {"requests": resources, "limits": dict(resources)},
            # This puts a crash's last lines in the pod's status, so we need no right to its log.
            "terminationMessagePolicy": "FallbackToLogsOnError",
            **container,
        }
        account = settings["kubernetes_service_account"]
        pod = {"containers": [ray], **({"serviceAccountName": account} if account else {})}
        return {
            "rayStartParams": _start_parameters(size, object_memory, settings[object_memory]),
            "template": {"metadata": {"labels": dict(labels)}, "spec": pod},
        }

    # Naming any port, as an overlay may, drops those that KubeRay would give the head's Service.
    ports = {"gcs-server": 6379, "dashboard": DASHBOARD_PORT}
    listed = [{"name": name, "containerPort": port} for name, port in ports.items()]
    fewest, most = (spec.min_workers or 1) - 1, spec.number_of_workers - 1
    # KubeRay waits for all `replicas` before it submits the entrypoint.
    counts = {"replicas": fewest, "minReplicas": fewest, "maxReplicas": most}
    autoscaler = {"enableInTreeAutoscaling": True, "autoscalerOptions": {"version": "v2"}}
    return {
        "rayVersion": _ray_version(image),
        "authOptions": {"mode": "token"},
        **(autoscaler if fewest < most else {}),
        "headGroupSpec": group("object_memory_head", ports=listed),
        "workerGroupSpecs": [{"groupName": "workers", **counts, **group("object_memory_worker")}],
    }


def _start_parameters(size: WorkerSize, setting: str, percent: int | None) -> dict[str, str]:
    if not percent:
        return {}
    store = size.mebibytes * 2**20 * percent // 100
    if store < _SMALLEST_OBJECT_STORE:
        raise SettingError(
            f"%{setting} {percent} is {store // 2**20} MiB of a node with {size.memory}, and Ray's "
            "object store needs 75. Raise it, or the memory in %worker_type."
        )
    return {"object-store-memory": str(store)}


def _ray_version(image: str) -> str:
    """The tag of someone's own image says nothing of Ray. The token is checked once it runs."""
    named = _RAYS_IMAGE.search(image)
    if named and version_of(named[1]) < _FIRST_RAY_WITH_TOKENS:
        raise SettingError(
            f"%kubernetes_image has Ray {named[1]}, which cannot ask for a token, so anyone in the "
            "cluster could run code in your session. Choose an image with Ray 2.52 or later."
        )
    return named[1] if named else TESTED_RAY


def _watchdog_command(session_id: str, start_minutes: float) -> str:
    # Long enough for a slow notebook to submit its job, and for a dashboard to be busy.
    patience = round(60 * min(max(start_minutes, 1), 3))
    source = Path(__file__).with_name("watchdog.py").read_text(encoding="utf-8")
    arguments = shlex.join(["-I", "-c", source, job_id(session_id), str(patience)])
    return f'exec "$(command -v python || command -v python3)" {arguments}'
