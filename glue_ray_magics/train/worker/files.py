"""Files that training writes and reads live on the session's disk, wherever the ranks are.

Rank 0 writes into a scratch folder and sends what appears there; a rank that loads fetches a copy.
So nothing depends on which nodes share a disk. The session also writes to s3://, with its own
credentials. Other URLs are used directly.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Callable

from glue_ray_magics.common import surroundings
from glue_ray_magics.train.core.messages import S3, ReadFiles, WriteFiles
from glue_ray_magics.train.core.rank import Rank


def is_url(path: str) -> bool:
    return "://" in path


class Stage:
    """A scratch folder that stands for the folder which holds `path` in the session."""

    def __init__(self, rank: Rank, folder: str, path: str) -> None:
        self._rank = rank
        self._folder = Path(folder)
        self._target = path.rstrip("/") if is_url(path) else os.path.normpath(path)
        self._sent: dict[Path, int] = {}
        name = os.path.basename(self._target)
        self._destination = self._target if name in (".", "..") else os.path.dirname(self._target)
        self.path = folder if name in (".", "..") else os.path.join(folder, name)

    def fetch(self) -> bool:
        """Copy the session's files here. Returns whether it had any."""
        files = self._rank.outbox.ask(ReadFiles(self._target))
        for name, content in files.items():
            file = self._folder / os.path.relpath(name, self._destination or ".")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return bool(files)

    def publish(self, overwrite: bool = True) -> None:
        """Send the files to the session. One that was sent before is taken to have only grown."""
        files = {}
        for file in sorted(path for path in self._folder.rglob("*") if path.is_file()):
            offset = self._sent.get(file, 0)
            with file.open("rb") as stream:
                stream.seek(offset)
                content = stream.read()
            if content or file not in self._sent:
                name = os.path.join(self._destination, file.relative_to(self._folder))
                files[name] = (offset, content)
                self._sent[file] = offset + len(content)
        if files:
            self._rank.outbox.ask(WriteFiles(files, keep=None if overwrite else self._target))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class SessionFiles:
    """A framework saves and loads through this, to reach the session's disk."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._stages: list[Stage] = []
        self._local: list[Path] = []
        self._stand_ins: dict[str, str] = {}

    def keep_on_this_node(self, folder: str) -> None:
        """For the rest of the cell: a folder that its owner also lists and deletes by itself."""
        self._local.append(Path(folder).absolute())

    def stand_in_for(self, url: str) -> str:
        """A path to give to code that makes folders before it saves. Saving to it writes `url`."""
        folder = self.stage("bucket").path
        self._stand_ins[folder] = url[: len(S3)]
        return f"{folder}/{url[len(S3) :]}"

    def _meant(self, path: str) -> str:
        for folder, scheme in self._stand_ins.items():
            if path.startswith(f"{folder}/"):
                return scheme + path[len(folder) + 1 :]
        return path

    def _is_direct(self, path: str) -> bool:
        if is_url(path):
            return not path.startswith(S3)
        return any(map(Path(path).absolute().is_relative_to, self._local))

    def stage(self, path: str) -> Stage:
        if not is_url(path):
            # The session follows a cell into another folder only once that cell has ended.
            path = os.path.join(surroundings.here().moved_to() or "", path)
        self._stages.append(Stage(self._rank, tempfile.mkdtemp(prefix="glue-ray-"), path))
        return self._stages[-1]

    def save(self, path: str, write: Callable[[str], Any], overwrite: bool) -> None:
        """Rank 0 writes, and any other rank that calls this waits until it has."""
        rank, path = self._rank, self._meant(path)
        # During a fit it is a callback that saves, perhaps one that only rank 0 has.
        alone = rank.in_shared_call or rank.progress is not None
        key = None if alone else ("saved", rank.count("saved"))
        if not rank.is_chief:
            if not alone:
                rank.receive(0, key)
            return
        with rank.doing("saving"):
            if self._is_direct(path):
                write(path)
            else:
                stage = self.stage(path)
                write(stage.path)
                stage.publish(overwrite)
                stage.discard()
        for other in range(1, 1 if alone else rank.size):
            rank.sender()(other, key, None)

    def local_copy(self, path: str) -> str:
        """Where this rank can read `path`: a copy of the session's, or failing that its own."""
        path = self._meant(path)
        if self._is_direct(path):
            return path
        stage = self.stage(path)
        if stage.fetch():
            return stage.path
        if is_url(path):
            raise FileNotFoundError(f"There is nothing at {path}.")
        return path

    def clear(self) -> None:
        self._local.clear()
        self._stand_ins.clear()
        while self._stages:
            self._stages.pop().discard()
