"""What Glue says of a session, in the forms that the notebook shows."""

from __future__ import annotations

import contextlib
import time
from datetime import datetime, timezone

from glue_ray_magics.backends.glue import sessions
from glue_ray_magics.backends.glue.api import GlueApi
from glue_ray_magics.backends.glue.faults import AwsError
from glue_ray_magics.backends.glue.model import (
    GlueSession,
    Operation,
)
from glue_ray_magics.common.redact import redact_value
from glue_ray_magics.link.session_calls import Status
from glue_ray_magics.link.spec import SessionInfo
from glue_ray_magics.session.backend import SessionSummary


def session_info(session: GlueSession, place: str) -> SessionInfo:
    workers = session.get("NumberOfWorkers") or 0
    arguments = session.get("DefaultArguments") or {}
    floor = str(arguments.get("--min-workers", arguments.get("--auto-scaling-ray-min-workers", 1)))
    versions = {
        "Glue": session.get("GlueVersion"),
        "Python": (session.get("Command") or {}).get("PythonVersion"),
    }
    return SessionInfo(
        session["Id"],
        place,
        nodes=max(int(floor), 1) if floor.isdigit() else 1,  # Glue does not say how many are up
        max_nodes=workers,
        versions={name: version for name, version in versions.items() if version},
    )


def session_summary(session: GlueSession) -> SessionSummary:
    ended = session["Status"] in sessions.ENDED_STATES
    return SessionSummary(
        session["Id"],
        session["Status"],
        float(session.get("CreatedOn") or 0),
        ended=ended,
        reason=sessions.why_ended(session) if ended else "",
    )


def session_status(api: GlueApi, info: SessionInfo, timeout_asked: int | None) -> Status:
    session = sessions.find(api, info.session_id)
    # Glue's published description of a session has no Timeout; only its own kernel's has.
    timeout = session.get("Timeout") or timeout_asked
    tags = info.tags
    with contextlib.suppress(AwsError):  # glue:GetTags is often not granted
        arn = api.session_arn(info.session_id)
        tags = api.call_once(Operation.GET_TAGS, ResourceArn=arn).get("Tags") or {}
    created = float(session.get("CreatedOn") or 0)
    ended = session["Status"] in sessions.ENDED_STATES
    arguments = (session.get("DefaultArguments") or {}).items()
    details = {
        "Ended": ended and sessions.why_ended(session),
        "Created": created and f"{datetime.fromtimestamp(created, timezone.utc):%F %T} UTC",
        "Role": session.get("Role"),
        "Worker type": session.get("WorkerType"),
        "Most workers": session.get("NumberOfWorkers"),
        "Max capacity": session.get("MaxCapacity"),
        "Idle timeout": session.get("IdleTimeout") and f"{session['IdleTimeout']} min",
        "Timeout": f"{timeout} min" if timeout else "Glue does not say",
        "Connections": ", ".join((session.get("Connections") or {}).get("Connections") or ()),
        "Arguments": " ".join(f"{name} {redact_value(name, text)}" for name, text in arguments),
    }
    status: Status = {
        "state": session["Status"],
        "tags": tags,
        "details": {label: str(value) for label, value in details.items() if value},
    }
    if created and timeout and not ended:
        status["seconds_left"] = max(created + 60 * timeout - time.time(), 0)
    return status
