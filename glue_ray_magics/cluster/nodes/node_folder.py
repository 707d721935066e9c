"""A session's private folder on one node, where its workers find its packages.

Every worker imports this as it starts, so it stays light.
"""

from __future__ import annotations

import json
import os
import stat
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

# In the workers' runtime environment, which Ray logs and shows: nothing secret may go there.
PREFIX = "GLUE_RAY_SESSION_PREFIX"
GCS_ADDRESS = "GLUE_RAY_SESSION_GCS"
STEPS_NEEDED = "GLUE_RAY_SESSION_STEPS"  # how many of the recipe's steps a worker waits for


class NodeFolder:
    """Its status is an object with these keys, all optional:

    steps      how many of the recipe's steps have been tried here
    error      why the last of them failed
    doing      the installer's progress
    paths      folders for the front of sys.path
    base       the sys.prefix that they were built over
    variables  for workers' environments
    is_head    the session kernel's own environment is here, so there is nothing to wait for
    """

    def __init__(self, prefix: str) -> None:
        self.path = Path(tempfile.gettempdir(), f"{prefix}{os.getuid()}")
        self.layer = self.path / "layer"
        self.files = self.path / "files"
        self.lock = self.path / "installer.lock"
        self._status = self.path / "status.json"

    @property
    def layer_site(self) -> str:
        return sysconfig.get_path("purelib", "posix_prefix", {"base": str(self.layer)})

    def create(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        found = self.path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            raise PermissionError(f"{self.path} belongs to someone else")
        # Python remembers a folder that is missing, and would not see a later `%pip install`.
        os.makedirs(self.layer_site, exist_ok=True)

    def status(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._status.read_bytes()))
        except FileNotFoundError:
            return {}

    def update(self, **changes: object) -> None:
        """Only one thread on a node writes: the agent's on the head, elsewhere the installer's."""
        draft = self._status.with_suffix(".new")
        draft.write_text(json.dumps({**self.status(), **changes}))
        draft.replace(self._status)
