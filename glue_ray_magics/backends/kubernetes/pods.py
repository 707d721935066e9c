"""What a pod's status means to the person who waits for it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from glue_ray_magics.backends.kubernetes.api_object import ApiObject
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.frames import Json

_IMAGE_FAULTS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
# A registry that is only slow or busy says none of these, and the kubelet tries again.
_FINAL_WORDS = (
    *("invalid", "never", "not found", "manifest unknown", "no match for platform"),
    *("does not exist", "denied", "unauthorized", "forbidden", "no basic auth"),
)
_CONTAINER_FAULTS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


class Stage(IntEnum):
    """How far a pod has come."""

    SCHEDULING = 0
    PULLING = 1
    STARTING = 2
    READY = 3


@dataclass(frozen=True)
class Trouble:
    """Something that keeps a pod from running."""

    cause: str  # completes "because ..."
    next_step: str
    may_pass: bool = False
    is_exit: bool = False  # Ray ended, and Kubernetes knows no reason

    def __str__(self) -> str:
        return f"{self.cause[0].upper()}{self.cause[1:]}. {self.next_step}"


class Pod(ApiObject):
    """A pod as the API server gave it."""

    @property
    def is_head(self) -> bool:
        return self._mark("labels", "ray.io/node-type") == "head"

    @property
    def image(self) -> str:
        return str(self.body["spec"]["containers"][0]["image"])

    @property
    def stage(self) -> Stage:
        if not self.body["spec"].get("nodeName"):
            return Stage.SCHEDULING
        if self._condition("Ready").get("status") == "True":
            return Stage.READY
        has_image = any(each.get("imageID") for each in self._containers)
        return Stage.STARTING if has_image else Stage.PULLING

    def obstacle(self) -> Trouble | None:
        """What keeps it from starting."""
        return self._cannot_start() or self._no_room()

    def death(self) -> Trouble | None:
        """If Ray's container has died, now or before a restart."""
        if self._status.get("reason") == "Evicted":
            cause = f"{self._label} was evicted: {_tidy(self._status.get('message'))}"
            return Trouble(cause, "Ask for more in %worker_type, or write less to its disk.")
        disruption = self._condition("DisruptionTarget")
        if disruption.get("status") == "True":
            cause = f"{self._label} was taken from its machine: {_tidy(disruption.get('message'))}"
            return Trouble(cause, "Ask the cluster's owner for machines that stay.", may_pass=True)
        ray = self.body["spec"]["containers"][0]
        status = next((each for each in self._containers if each["name"] == ray["name"]), {})
        states = (status.get(key, {}).get("terminated") for key in ("state", "lastState"))
        ended = next(filter(None, states), None)
        if ended and ended.get("reason") == "OOMKilled":
            limit = ray.get("resources", {}).get("limits", {}).get("memory", "its machine's")
            return Trouble(
                f"{self._label} was killed for using more than {limit} of memory",
                "Give it more with %worker_type, or lower %object_memory_"
                f"{'head' if self.is_head else 'worker'}.",
            )
        if not ended or self.is_leaving or not ended.get("exitCode"):
            return None
        last_lines = "\n".join(str(ended.get("message", "")).strip().splitlines()[-6:])
        return Trouble(
            f"Ray exited with code {ended['exitCode']} in {self._label}"
            + (f": {redact(last_lines).rstrip('.')}" if last_lines else ""),
            "Check %kubernetes_image, which needs bash and Ray 2.52 or later, and any overlay.",
            is_exit=True,
        )

    def _cannot_start(self) -> Trouble | None:
        for container in self._containers:
            waiting = container.get("state", {}).get("waiting", {})
            reason, said = waiting.get("reason", ""), _tidy(waiting.get("message"))
            if reason in _IMAGE_FAULTS:
                return Trouble(
                    f"the image {container.get('image') or self.image} cannot be pulled: {said}",
                    "Check %kubernetes_image and, for a private registry, imagePullSecrets in "
                    "%kubernetes_overlay.",
                    may_pass=not any(word in f"{reason} {said}".lower() for word in _FINAL_WORDS),
                )
            if reason in _CONTAINER_FAULTS:
                return Trouble(
                    f"{self._label} cannot start its container: {said}",
                    "Check %kubernetes_overlay and %kubernetes_image.",
                    may_pass="timed out" in said,
                )
        return None

    def _no_room(self) -> Trouble | None:
        scheduled = self._condition("PodScheduled")
        if scheduled.get("reason") != "Unschedulable" or self.is_leaving:
            return None
        wanted = self.body["spec"]["containers"][0].get("resources", {}).get("requests", {})
        size = ", ".join(f"{name}={amount}" for name, amount in wanted.items())
        said = _tidy(str(scheduled.get("message")).partition(" preemption:")[0])
        return Trouble(
            f"no machine has room for a pod with {size}: {said.partition('. no new claims')[0]}",
            "If the cluster does not add machines by itself, choose a smaller %worker_type or "
            "fewer workers, or tolerate its taints in %kubernetes_overlay.",
            may_pass=True,
        )

    @property
    def _label(self) -> str:
        return f"the {'head' if self.is_head else 'worker'} pod {self.name}"

    @property
    def _containers(self) -> list[Json]:
        status = self._status
        return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]

    def _condition(self, kind: str) -> Json:
        conditions = self._status.get("conditions", [])
        return next((each for each in conditions if each["type"] == kind), {})


def refused_pod(message: str) -> Trouble:
    """For a pod that was never created, from the API server's answer to KubeRay."""
    said = _tidy(message.partition(" is forbidden: ")[2] or message)
    if "exceeded quota" in message:
        return Trouble(
            f"the namespace's quota has no room for a pod: {said}",
            "Choose a smaller %worker_type or fewer workers, stop a session that %list_sessions "
            "shows, or ask for a larger quota.",
        )
    return Trouble(
        f"Kubernetes refused to create a pod: {said}",
        "Check %kubernetes_service_account, and meet the cluster's policies in "
        "%kubernetes_overlay.",
        may_pass=not any(word in message.lower() for word in ("forbidden", "denied", "invalid")),
    )


def _tidy(text: object) -> str:
    return redact(" ".join(str(text or "no reason was given").split()))[:600].rstrip(".")
