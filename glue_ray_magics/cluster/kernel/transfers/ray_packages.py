"""Folders as packages in Ray's own store, from which every node fetches them."""

from __future__ import annotations

import contextlib
import hashlib
import io
import threading
import time
import zipfile
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from glue_ray_magics.cluster import ray_private

# Ray deletes a package once its last pin has run out, also when a session was killed. Earlier
# versions stay pinned for tasks that are still queued and actors that restart.
_PIN_SECONDS = 300
_KEPT_VERSIONS = 8


class RayPackages:
    """The latest versions of one folder. `SessionFolders` publishes one at each change."""

    def __init__(self) -> None:
        self._pinned: deque[str] = deque(maxlen=_KEPT_VERSIONS)

    def publish(self, folder: Path, names: Iterable[str]) -> str:
        """Store these files of the folder, and return the URI for a runtime env."""
        content = _zipped(folder, names)
        uri = f"gcs://_ray_pkg_{hashlib.sha256(content).hexdigest()[:32]}.zip"
        ray_private.pin_package(uri, _PIN_SECONDS)
        ray_private.add_package(uri, content)
        if not self._pinned:
            threading.Thread(target=self._keep_pinned, name="glue-ray-pins", daemon=True).start()
        self._pinned.append(uri)
        return uri

    def _keep_pinned(self) -> None:
        while True:
            time.sleep(_PIN_SECONDS / 5)
            for uri in set(self._pinned):
                with contextlib.suppress(Exception):  # a cell may have disconnected for a while
                    ray_private.pin_package(uri, _PIN_SECONDS)


def _zipped(folder: Path, names: Iterable[str]) -> bytes:
    """The same files give the same bytes, so that Ray goes on using the same workers."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(names):
            with contextlib.suppress(FileNotFoundError):
                member = zipfile.ZipInfo(name)
                member.external_attr = (folder / name).stat().st_mode << 16
                archive.writestr(member, (folder / name).read_bytes())
    return content.getvalue()
