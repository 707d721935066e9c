"""The private names of Ray's that a job needs."""

from __future__ import annotations

from typing import Any

from glue_ray_magics.link.dashboard.wire import package_uri
from glue_ray_magics.link.frames import LinkBroken

# By module, the classes whose `fit` every trainer of Ray Train V1 and V2 inherits.
TRAINER_BASES = {
    "ray.train.base_trainer": "BaseTrainer",
    "ray.train.v2.api.data_parallel_trainer": "DataParallelTrainer",
}

_TIMEOUT_SECONDS = 20


class Store:
    """The part of the cluster's key-value store that Ray's package upload writes to.

    Its methods raise LinkBroken.
    """

    def __init__(self, address: str) -> None:
        try:
            from ray._raylet import GcsClient  # type: ignore[attr-defined]
        except ImportError:
            from ray._private.gcs_utils import GcsClient  # Ray 2.4
        self._client = GcsClient(address=address)

    def get(self, name: str) -> bytes | None:
        value: bytes | None = self._call("internal_kv_get", name)
        return value

    def put(self, name: str, value: bytes) -> None:
        self._call("internal_kv_put", name, value, True)

    def delete(self, name: str) -> None:
        self._call("internal_kv_del", name, False)

    def delete_all(self, prefix: str) -> None:
        self._call("internal_kv_del", prefix, True)

    def _call(self, method: str, name: str, *arguments: object) -> Any:
        key = package_uri(name).encode()
        try:
            return getattr(self._client, method)(key, *arguments, None, timeout=_TIMEOUT_SECONDS)
        except Exception as error:
            # Ray's message may quote the value.
            raise LinkBroken(f"Ray's GCS does not answer ({type(error).__name__})") from None
