"""The channel to a job's agent, which also looks after the session's cluster."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence

from glue_ray_magics.backends.agent_channel import AgentChannel, session_ended
from glue_ray_magics.backends.jobs.job import Job
from glue_ray_magics.backends.jobs.provider import Cluster
from glue_ray_magics.backends.jobs.route import Refused
from glue_ray_magics.backends.jobs.url_route import LoginRedirect
from glue_ray_magics.link.calls import Answer
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.errors import GlueRayError, OutOfReachError, SessionLostError
from glue_ray_magics.link.frames import Bytes, Json, LinkBroken
from glue_ray_magics.link.session_calls import STATUS
from glue_ray_magics.session.backend import Listener

EXIT_SECONDS = 30.0
_ACK_SECONDS = 5.0  # each one costs a request, and a spell of quick polling
_HURRIED_DELETE_SECONDS = 1.5


class JobChannel(AgentChannel):
    """Stopping also waits for Ray to end the job, or deletes a cluster that was made for it."""

    def __init__(self, cluster: Cluster, job: Job, listener: Listener, minutes: float) -> None:
        super().__init__(
            self._dial,
            listener,
            reconnect_seconds=minutes * 60,
            reconnect_hint=f"When the cluster is in reach again, run %reconnect {job.session_id}",
            ack_seconds=_ACK_SECONDS,
        )
        self._cluster = cluster
        self._job = job
        self._has_dialled = False

    def call(
        self, method: str, arguments: Json | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        answer = super().call(method, arguments, buffers)
        if method == STATUS.method.value:
            answer.value.setdefault("details", {}).update(self._cluster.details())
        return answer

    def stop(self, *, wait: bool) -> list[str]:
        if self._cluster.ends_with_session:
            return self._delete_cluster() if wait else self._delete_cluster_in_a_hurry()
        last_message = super().stop(wait=wait)
        if wait:
            with contextlib.suppress(LinkBroken):
                self._job.wait_until_ended(EXIT_SECONDS)
        return last_message

    def detach(self) -> None:
        super().detach()
        self._cluster.release()

    def on_end(self, error: GlueRayError) -> None:
        super().on_end(error)
        self._cluster.release()

    def _delete_cluster(self) -> list[str]:
        last_message = []
        try:
            # The agent is asked only for the names of the files that will go.
            with contextlib.suppress(GlueRayError):
                last_message = super().stop(wait=True)
        finally:
            self._cluster.delete()
        self.detach()
        return last_message

    def _delete_cluster_in_a_hurry(self) -> list[str]:
        deleting = threading.Thread(target=self._try_to_delete, daemon=True)
        deleting.start()
        deleting.join(_HURRIED_DELETE_SECONDS)
        self.detach()
        return []

    def _try_to_delete(self) -> None:
        """If this fails, the cluster ends by itself."""
        with contextlib.suppress(LinkBroken, GlueRayError):
            self._cluster.delete()

    def _dial(self) -> Connection:
        try:
            connection = self._job.dial()
        except (LinkBroken, SessionLostError, Refused) as fault:
            if reason := self._cluster.loss():
                raise session_ended(reason) from None
            if self._has_dialled and isinstance(fault, (Refused, LoginRedirect)):
                # Waiting would hold the kernel, in which the user has to renew the login.
                raise OutOfReachError(
                    f"{fault} The session may still be running. Once the login is renewed, run "
                    f"%reconnect {self._job.session_id}"
                ) from None
            raise
        self._has_dialled = True
        return connection
