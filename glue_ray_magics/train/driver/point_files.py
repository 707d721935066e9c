"""The folder of `--checkpoint`: for each fit of the cell, NumPy archives with arrays and JSON.

`fit-1.npz` holds the first fit as its latest epoch began, or as it ended. `fit-1-step.npz` holds it
at a later step of that epoch.
"""

from __future__ import annotations

import json
import os
import threading
import uuid

import numpy as np

from glue_ray_magics.train.core.messages import S3, ResumePoint
from glue_ray_magics.train.driver import storage
from glue_ray_magics.train.errors import CheckpointError

FORMAT = 1
_KIND = "glue-ray-magics fit"
_FIELDS = ("fit", "attempt", "epoch", "steps", "has_ended", "tree")


class PointFiles:
    """Writes in a thread of its own. Of the points that wait for one file, the newest is kept."""

    def __init__(self, path: str) -> None:
        if path[: len(S3)].lower() == S3:
            self.path = S3 + path[len(S3) :].rstrip("/")
        elif "://" in path:
            raise CheckpointError(f"--checkpoint takes a folder or an s3:// URL, not {path}.")
        else:
            self.path = os.path.abspath(os.path.expanduser(path))
        self._waiting: dict[str, ResumePoint] = {}
        self._lock = threading.Lock()
        self._writer: threading.Thread | None = None
        self.failure: str | None = None  # of the latest write

    def check_writable(self) -> None:
        probe = f"{self.path}/.{uuid.uuid4().hex}"
        try:
            storage.write_atomically(probe, lambda file: None)
        except OSError as error:
            raise CheckpointError(
                f"Cannot keep snapshots in {self.path} ({error.strerror or error}). Give "
                "--checkpoint a folder, or a place in a bucket, that the session can write to."
            ) from None
        try:
            storage.remove(probe)
        except OSError:
            return  # Snapshots need no right to delete.

    def _name(self, fit: int, is_within_epoch: bool) -> str:
        return f"{self.path}/fit-{fit}{'-step' * is_within_epoch}.npz"

    def read(self, fit: int) -> list[ResumePoint]:
        names = [self._name(fit, is_within_epoch) for is_within_epoch in (False, True)]
        try:
            return [_read(name) for name in names if storage.exists(name)]
        except OSError as error:
            raise CheckpointError(f"Cannot read the snapshots in {self.path}: {error}.") from None

    def write_soon(self, point: ResumePoint) -> None:
        with self._lock:
            self._waiting[self._name(point.fit, point.is_within_epoch)] = point
            if self._writer is None:
                self._writer = threading.Thread(target=self._write_all, daemon=True)
                self._writer.start()

    def _write_all(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._writer = None
                    return
                name = next(iter(self._waiting))
                point = self._waiting.pop(name)
            try:
                _write(name, point)
                self.failure = None
            except Exception as error:  # This thread has nobody to raise to.
                self.failure = f"Could not write the snapshot {name} ({error})."

    def flush(self) -> None:
        while (writer := self._writer) is not None:
            writer.join(0.1)  # Short waits, because an interrupt cannot break one.


def _write(name: str, point: ResumePoint) -> None:
    header = {"kind": _KIND, "format": FORMAT, **{key: getattr(point, key) for key in _FIELDS}}
    arrays = {str(position): array for position, array in enumerate(point.arrays)}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    storage.write_atomically(name, lambda file: np.savez(file, **arrays))


def _read(name: str) -> ResumePoint:
    with storage.opened(name) as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                if header["kind"] != _KIND:
                    raise ValueError
                if header["format"] <= FORMAT:
                    arrays = [archive[str(position)] for position in range(len(archive) - 1)]
                    return ResumePoint(**{key: header[key] for key in _FIELDS}, arrays=arrays)
        except Exception:  # zipfile, NumPy and JSON each have their own ways to fail
            raise CheckpointError(
                f"{name} is damaged, or is not a snapshot of %%distributed. It was left as it is. "
                "To train from the start, delete it or give --checkpoint another path."
            ) from None
    raise CheckpointError(
        f"{name} has format {header['format']}, and this release reads up to {FORMAT}. It was left "
        "as it is. Upgrade glue-ray-magics."
    )
