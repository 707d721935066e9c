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
from typing import TypedDict

# In the workers' runtime environment, which Ray logs and shows: nothing secret may go there.
PREFIX = "GLUE_RAY_SESSION_PREFIX"
GCS_ADDRESS = "GLUE_RAY_SESSION_GCS"
STEPS_NEEDED = "GLUE_RAY_SESSION_STEPS"  # how many of the recipe's steps a worker waits for


class NodeStatus(TypedDict, total=False):
    """The file by which whoever installs packages on a node tells its workers how far that is."""

    steps: int  # how many of the recipe's steps have been tried here
    error: str | None  # why the last of them failed
    doing: str | None  # the installer's progress
    paths: list[str]  # folders for the front of sys.path
    base: str  # the sys.prefix that they were built over
    variables: dict[str, str]  # for workers' environments
    is_head: bool  # the session kernel's own environment is here, so there is nothing to wait for


class NodeFolder:
    """The folder's paths and its status. The agent, the node's installer and workers all use it."""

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

    def status(self) -> NodeStatus:
        try:
            status: NodeStatus = json.loads(self._status.read_bytes())
        except FileNotFoundError:
            return {}
        return status

    def update(self, changes: NodeStatus) -> None:
        """Only one thread on a node writes: the agent's on the head, elsewhere the installer's."""
        draft = self._status.with_suffix(".new")
        draft.write_text(json.dumps({**self.status(), **changes}))
        draft.replace(self._status)
