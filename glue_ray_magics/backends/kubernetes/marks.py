"""The name, labels and annotations by which every release knows a session's RayJob."""

from __future__ import annotations

import hashlib
import re

PREFIX = "glue-ray-magics/"
MANAGED_BY = "app.kubernetes.io/managed-by"
US = "glue-ray-magics"
# Differs for each create call. The pods carry it too.
RUN_LABEL = f"{PREFIX}run"
FORMAT_ANNOTATION = f"{PREFIX}format"
FORMAT_VERSION = "1"
SESSION_ANNOTATION = f"{PREFIX}session-id"
TAGS_ANNOTATION = f"{PREFIX}tags"

_LABEL_PART = re.compile(r"[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?")


def ray_job_name(session_id: str) -> str:
    """At most 36 characters: KubeRay takes 47, and shortens the names that it derives from 44."""
    readable = re.sub("[^a-z0-9]+", "-", session_id.lower())[:16].strip("-")
    digest = hashlib.sha256(session_id.encode()).hexdigest()[:10]
    return "-".join(filter(None, ("glue-ray", readable, digest)))


def tag_labels(tags: dict[str, str]) -> dict[str, str]:
    """The tags that are labels as they stand. With no "/", none can be one of Ray's or Kueue's."""
    return {
        key: value
        for key, value in tags.items()
        if _LABEL_PART.fullmatch(key) and _LABEL_PART.fullmatch(value or "empty")
    }
