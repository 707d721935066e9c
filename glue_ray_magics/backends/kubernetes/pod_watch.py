"""Follows a cluster's pods. Polling would miss a death: KubeRay deletes a dead pod at once."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable

from glue_ray_magics.backends.kubernetes import marks
from glue_ray_magics.backends.kubernetes.api import Api
from glue_ray_magics.backends.kubernetes.pods import Pod, Stage, Trouble
from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.link.frames import LinkBroken

_ROUND_SECONDS = 15
_PAUSE_AFTER_FAULT_SECONDS = 3.0


def list_pods(api: Api, run: str) -> list[Pod]:
    """The head first."""
    listed = api.call("GET", api.core_path("pods"), params=_selector(run))["items"]
    return sorted(map(Pod, listed), key=lambda pod: (not pod.is_head, pod.name))


class PodWatch:
    """A thread that calls `on_change` after each change, and every few seconds without one."""

    def __init__(self, api: Api, run: str, on_change: Callable[[], None]) -> None:
        self._api = api
        self._run = run
        self._on_change = on_change
        self._stopped = threading.Event()
        self._were_ready: set[str] = set()
        # Both are replaced and never changed, so other threads read them without a lock.
        self._pods: dict[str, Pod] = {}
        self.deaths: dict[str, Trouble] = {}  # by the pod's uid, also once it is gone

    @property
    def pods(self) -> list[Pod]:
        return [pod for pod in self._pods.values() if not pod.is_leaving]

    def start(self) -> None:
        threading.Thread(target=self._follow, name="glue-ray-pods", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _follow(self) -> None:
        while not self._stopped.is_set():
            # Whoever else calls the API server reports such faults.
            with contextlib.suppress(LinkBroken, GlueRayError, OSError, ValueError):
                listed = self._api.call("GET", self._path, params=_selector(self._run))
                pods = {pod.uid: pod for pod in map(Pod, listed["items"])}
                self._note_deaths(*pods.values())
                self._pods, version = pods, listed["metadata"]["resourceVersion"]
                while version and not self._stopped.is_set():
                    self._on_change()
                    version = self._watch_from(version)
            self._stopped.wait(_PAUSE_AFTER_FAULT_SECONDS)

    def _watch_from(self, version: str) -> str:
        """The version to go on from, or nothing if the server no longer has this one."""
        query = {"watch": "1", "resourceVersion": version, "timeoutSeconds": str(_ROUND_SECONDS)}
        query |= {"allowWatchBookmarks": "true", **_selector(self._run)}
        seconds = (10.0, _ROUND_SECONDS + 15.0)
        with self._api.send("GET", self._path, seconds, params=query, stream=True) as response:
            self._api.require_ok(response)
            for line in filter(None, response.iter_lines(chunk_size=2**16)):
                event = json.loads(line)
                if event["type"] == "ERROR" or self._stopped.is_set():
                    return ""
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self._note(Pod(event["object"]), gone=event["type"] == "DELETED")
        return version

    def _note(self, pod: Pod, *, gone: bool) -> None:
        self._note_deaths(pod)
        others = {uid: each for uid, each in self._pods.items() if uid != pod.uid}
        self._pods = others if gone else {**others, pod.uid: pod}
        self._on_change()

    def _note_deaths(self, *pods: Pod) -> None:
        self._were_ready |= {pod.uid for pod in pods if pod.stage is Stage.READY}
        for pod in pods:
            death = pod.death()
            # A worker that has run also exits when the autoscaler drains it, or with the head.
            is_routine = pod.uid in self._were_ready and not pod.is_head
            if death and not (death.is_exit and is_routine):
                self.deaths = {pod.uid: death} | self.deaths

    @property
    def _path(self) -> str:
        return self._api.core_path("pods")


def _selector(run: str) -> dict[str, str]:
    return {"labelSelector": f"{marks.RUN_LABEL}={run}"}
