"""Folders as packages in Ray's own store, from which every node fetches them.

Ray has no public way to add one after `ray.init`, so this uses its private packaging module.
tests/contract/test_transfers.py exercises each name on a real cluster.
"""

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

# Ray deletes a package once its last pin has run out, also when a session was killed. Earlier
# versions stay pinned for tasks that are still queued and actors that restart.
_PIN_SECONDS = 300
_KEPT_VERSIONS = 8


class RayPackages:
    def __init__(self) -> None:
        self._pinned: deque[str] = deque(maxlen=_KEPT_VERSIONS)

    def publish(self, folder: Path, names: Iterable[str]) -> str:
        """Store these files of the folder, and return the URI for a runtime env."""
        from ray._private.runtime_env import packaging

        content = _zipped(folder, names)
        uri = f"gcs://_ray_pkg_{hashlib.sha256(content).hexdigest()[:32]}.zip"
        packaging.pin_runtime_env_uri(uri, expiration_s=_PIN_SECONDS)
        if not packaging.package_exists(uri):
            packaging.upload_package_to_gcs(uri, content)
        if not self._pinned:
            threading.Thread(target=self._keep_pinned, name="glue-ray-pins", daemon=True).start()
        self._pinned.append(uri)
        return uri

    def _keep_pinned(self) -> None:
        from ray._private.runtime_env import packaging

        while True:
            time.sleep(_PIN_SECONDS / 5)
            for uri in set(self._pinned):
                with contextlib.suppress(Exception):  # a cell may have disconnected for a while
                    packaging.pin_runtime_env_uri(uri, expiration_s=_PIN_SECONDS)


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
