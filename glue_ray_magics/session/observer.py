"""Asks a session's agent without attaching, so that the session's notebook keeps it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence

from glue_ray_magics.link.calls import Answer, ConnectionCaller
from glue_ray_magics.link.connection import Connection
from glue_ray_magics.link.errors import ClusterError
from glue_ray_magics.link.frames import Bytes, Json, LinkBroken
from glue_ray_magics.session.backend import Backend
from glue_ray_magics.session.session import find_session

_RETRY_SECONDS = 1.0


class Observer:
    """A `Caller` for one thread. It dials again for `patience` seconds when a connection breaks."""

    def __init__(self, backend: Backend, session_id: str, patience: float) -> None:
        self._backend = backend
        self._session_id = session_id
        self._patience = patience
        self._connection: Connection | None = None

    def __enter__(self) -> Observer:
        """A session that cannot be reached to begin with fails at once."""
        try:
            self._connection = self._backend.dial(self._session_id)
        except LinkBroken as fault:
            raise ClusterError(f"Session {self._session_id} does not answer: {fault}.") from None
        return self

    def __exit__(self, *failure: object) -> None:
        self._hang_up()

    def call(
        self, method: str, arguments: Json | None = None, buffers: Sequence[Bytes] = ()
    ) -> Answer:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                self._connection = self._connection or self._backend.dial(self._session_id)
                return ConnectionCaller(self._connection).call(method, arguments, buffers)
            except (LinkBroken, ClusterError) as fault:
                self._hang_up()
                with contextlib.suppress(ClusterError):
                    find_session(self._backend, self._session_id, running=True)  # says why it ended
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"Session {self._session_id} is out of reach ({str(fault).rstrip('.')}). "
                        "It may still be running; try again."
                    ) from None
            time.sleep(_RETRY_SECONDS)

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
