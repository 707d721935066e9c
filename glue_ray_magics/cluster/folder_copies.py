"""Copies of the notebook's files in a folder that cells also write to.

A record in the folder tells the copies from everything else, so only copies are ever removed.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

RECORD_NAME = ".glue-ray-copies.json"
_FORMAT = 1


class FolderCopies:
    """One folder's record. The session kernel updates it, and a job reads it as it ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.digests: dict[str, str] = {}
        self._marks: dict[str, list[int] | None] = {}
        with contextlib.suppress(OSError, ValueError, KeyError):
            record = json.loads((folder / RECORD_NAME).read_bytes())
            self.digests, self._marks = record["digests"], record["marks"]

    def lacking(self, digests: Mapping[str, str]) -> list[str]:
        return [
            name
            for name, digest in digests.items()
            if self.digests.get(name) != digest or not (self.folder / name).exists()
        ]

    def add(self, digests: Mapping[str, str]) -> None:
        """Record files that have just been written."""
        self.digests.update(digests)
        self._marks.update({name: self._mark(name) for name in digests})
        self._save()

    def remove(self, names: Iterable[str]) -> None:
        """A copy that a cell has since written to is kept, and is no longer a copy."""
        for name in list(names):
            del self.digests[name]
            if self._marks.pop(name) not in (None, self._mark(name)):
                continue
            path = self.folder / name
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
                forget_bytecode(path)
                with contextlib.suppress(OSError):
                    (path.parent / "__pycache__").rmdir()
                for parent in list(Path(name).parents)[:-1]:
                    (self.folder / parent).rmdir()
        self._save()

    def _mark(self, name: str) -> list[int] | None:
        try:
            status = os.stat(self.folder / name)
        except OSError:
            return None
        return [status.st_size, status.st_mtime_ns]

    def _save(self) -> None:
        record = self.folder / RECORD_NAME
        if self.digests:
            content = {"format": _FORMAT, "digests": self.digests, "marks": self._marks}
            record.write_text(json.dumps(content))
        else:
            record.unlink(missing_ok=True)


def remove_unchanged_copies(folder: Path) -> None:
    """Leave only what the session itself wrote."""
    copies = FolderCopies(folder)
    with contextlib.suppress(OSError):
        copies.remove(copies.digests)


def forget_bytecode(source: Path) -> None:
    """Python trusts bytecode whose source has the same size and second, as a quick edit may."""
    if source.suffix == ".py":
        with contextlib.suppress(OSError):
            for compiled in (source.parent / "__pycache__").iterdir():
                if compiled.name.startswith(f"{source.stem}."):
                    compiled.unlink()
