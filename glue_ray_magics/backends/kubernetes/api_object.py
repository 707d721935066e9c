"""What every object of Kubernetes has."""

from __future__ import annotations

from dataclasses import dataclass

from glue_ray_magics.link.frames import Json


@dataclass(frozen=True)
class ApiObject:
    """An object as the API server gave it. `Pod` and `Record` add what theirs means."""

    body: Json

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def is_leaving(self) -> bool:
        return "deletionTimestamp" in self.body["metadata"]

    @property
    def _status(self) -> Json:
        return dict(self.body.get("status") or {})

    def _mark(self, kind: str, key: str) -> str:
        """One of its "labels" or "annotations"."""
        return str(self.body["metadata"].get(kind, {}).get(key, ""))
