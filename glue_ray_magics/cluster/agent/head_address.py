"""What a user would call the head in order to forward one of its ports."""

from __future__ import annotations

import os
from pathlib import Path

_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def host_name() -> str:
    """In a pod, that is the pod's name."""
    return os.uname().nodename


def pod_namespace() -> str:
    """Empty away from Kubernetes."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return ""
    try:
        return _NAMESPACE_FILE.read_text().strip()
    except OSError:  # the pod was given no token
        return os.environ.get("RAY_CLUSTER_NAMESPACE") or "NAMESPACE"
