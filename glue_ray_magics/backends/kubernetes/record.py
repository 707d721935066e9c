"""What a RayJob says of its session."""

from __future__ import annotations

from datetime import datetime

from glue_ray_magics.backends.kubernetes import marks
from glue_ray_magics.backends.kubernetes.api_object import ApiObject
from glue_ray_magics.backends.kubernetes.watchdog import NO_SESSION
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.dashboard.wire import LoggedEnding
from glue_ray_magics.session.backend import SessionSummary, stored_tags

_REASONS = {
    "DeadlineExceeded": "it reached its %timeout",
    "PreRunningDeadlineExceeded": "its pods were not ready within its %start_timeout",
}


class Record(ApiObject):
    """A RayJob as the API server gave it."""

    @property
    def session_id(self) -> str:
        return self._mark("annotations", marks.SESSION_ANNOTATION)

    @property
    def run(self) -> str:
        return self._mark("labels", marks.RUN_LABEL)

    @property
    def is_ours(self) -> bool:
        """A copy that someone made of one of ours, under another name, is theirs."""
        managed = self._mark("labels", marks.MANAGED_BY) == marks.US
        return managed and self.name == marks.ray_job_name(self.session_id)

    @property
    def created(self) -> float:
        return _unix_time(self.body["metadata"]["creationTimestamp"])

    @property
    def finished(self) -> float:
        return _unix_time(self._status["endTime"]) if "endTime" in self._status else self.created

    @property
    def phase(self) -> str:
        """Empty until KubeRay's operator has seen the RayJob."""
        return str(self._status.get("jobDeploymentStatus", ""))

    @property
    def is_queued(self) -> bool:
        return bool(self.body["spec"].get("suspend")) or self.phase.startswith("Suspend")

    @property
    def has_ended(self) -> bool:
        return self.is_leaving or self.phase in ("Complete", "Failed", "ValidationFailed")

    @property
    def missed_its_start(self) -> bool:
        return self._status.get("reason") == "PreRunningDeadlineExceeded"

    @property
    def cluster_name(self) -> str:
        return str(self._status.get("rayClusterName", ""))

    @property
    def asks_for_a_token(self) -> bool:
        """An operator that is older than its definitions drops the fields that it does not know."""
        return "authOptions" in self.body["spec"]["rayClusterSpec"]

    @property
    def pod_refusal(self) -> str:
        """Why the operator could not create a pod, as when a quota is used up."""
        for condition in self._status.get("rayClusterStatus", {}).get("conditions", []):
            if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
                return redact(" ".join(condition.get("message", "").split()))
        return ""

    @property
    def reason(self) -> str:
        """Completes "The session ended because ..."."""
        message = str(self._status.get("message", ""))
        if self.phase == "Complete":
            stopped = self._status.get("jobStatus") == "STOPPED"
            return (
                "its Ray job was stopped" if stopped else "it reached its %idle_timeout or %timeout"
            )
        if self.phase == "ValidationFailed":
            return f"KubeRay refused its RayJob: {redact(message).rstrip('.')}"
        if self.phase != "Failed":
            return "its RayJob was deleted"
        if message.rstrip().endswith(NO_SESSION):
            return NO_SESSION
        if ending := LoggedEnding.find(message):
            return ending.reason
        last_lines = redact("\n".join(message.strip().splitlines()[-8:])).rstrip(".")
        return _REASONS.get(self._status.get("reason", ""), f"its RayJob failed: {last_lines}")

    def summary(self) -> SessionSummary:
        tags = stored_tags(self._mark("annotations", marks.TAGS_ANNOTATION))
        if self.has_ended:
            state = "FAILED" if self.phase.endswith("Failed") else "STOPPED"
        else:
            state = "QUEUED" if self.is_queued else "STARTING"
            state = "RUNNING" if self.phase == "Running" else state
        reason = self.reason if self.has_ended else ""
        return SessionSummary(self.session_id, state, self.created, tags, self.has_ended, reason)


def _unix_time(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()
