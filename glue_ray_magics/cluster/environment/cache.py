"""Built package sets, kept under the hash of everything that went into them.

KEY/                 a finished set; it appears by one rename and never changes
KEY/users/*          a link to each layer that is laid over it
KEY.lock             held while the set is built, joined or removed
KEY.unfinished-*/    being built or removed; rubbish once the lock is free
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from glue_ray_magics.cluster.environment.indexes import IndexSettings, cache_home
from glue_ray_magics.cluster.environment.installer import can_write
from glue_ray_magics.cluster.environment.inventory import Inventory
from glue_ray_magics.cluster.environment.process import POLL_SECONDS, Supervision
from glue_ray_magics.cluster.environment.requirements import (
    NUMPY_FOR_TENSORFLOW,
    local_path,
    wants_keras_2,
)
from glue_ray_magics.cluster.environment.venvs import VirtualEnv, replace_with_link

FORMAT = 1
MOST_BYTES = 10 * 2**30
MOST_SETS = 20
# On a shared disk we cannot see whether another machine's layer still exists.
_OTHER_MACHINE_SECONDS = 7 * 24 * 3600
_MANIFEST = "manifest.json"
_WAITING = "Waiting for another session that is installing the same packages"


@dataclass
class PackageSet:
    """The packages installed for one list of requirements, and what to tell the user of them."""

    environment: VirtualEnv
    notes: list[str]


def cache_key(
    requirements: Sequence[str], base: Inventory, variables: Mapping[str, str]
) -> str | None:
    """None if a requirement is a source folder, which may have changed in any way."""
    asked = set()
    for text in requirements:
        path = local_path(text)
        if path is None:
            asked.add("".join(text.split()))
        elif path.is_file():
            asked.add(text.rpartition("/")[2] + _file_hash(path))
        else:
            return None
    inputs = [
        FORMAT,
        sorted(asked),
        [sys.version, os.path.realpath(sys.executable), os.uname().machine],
        sorted(map(str, base)),
        IndexSettings(variables).identity(),
        wants_keras_2(variables),
        NUMPY_FOR_TENSORFLOW,
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]


class PackageCache:
    """One user's package sets, by key. `build_environment` looks here before it installs."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def of_user(cls, variables: Mapping[str, str]) -> PackageCache:
        chosen = variables.get("GLUE_RAY_CACHE_DIR")
        folder = Path(chosen).expanduser() if chosen else cache_home(variables) / "glue-ray"
        return cls(folder.absolute() / "packages")

    def is_writable(self) -> bool:
        return can_write(self.root)

    def find(self, key: str, layer: Path, supervision: Supervision) -> PackageSet | None:
        """The finished set, which is then kept for as long as `layer` exists."""
        if not os.path.exists(self.root / key):
            return None
        try:
            with self._waiting_for_lock(key, supervision):
                return self._join(key, layer)
        except OSError:  # a read-only or full disk still serves what it holds
            return self._read(key)

    def build(
        self,
        key: str,
        layer: Path,
        fill: Callable[[VirtualEnv], list[str]],
        supervision: Supervision,
    ) -> PackageSet:
        """Have `fill` build the set and give its notes, unless another session gets there first."""
        self.root.mkdir(parents=True, exist_ok=True, mode=0o700)
        with self._waiting_for_lock(key, supervision):
            if found := self._join(key, layer):
                return found
            self._remove(key)
            self.trim()
            unfinished = self._unfinished(key)
            try:
                notes = fill(VirtualEnv(unfinished))
                manifest = {"format": FORMAT, "bytes": _size(unfinished), "notes": notes}
                (unfinished / _MANIFEST).write_text(json.dumps(manifest))
                unfinished.rename(self.root / key)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
            self._join(key, layer)
        self.trim()
        return PackageSet(VirtualEnv(self.root / key), notes)

    def trim(self) -> None:
        """Remove rubbish, and the sets that were used longest ago while there are too many."""
        keys = {name[:32] for name in os.listdir(self.root) if re.match(r"[0-9a-f]{32}", name)}
        count = size = 0
        for key in sorted(keys, key=self._last_use, reverse=True):
            manifest = self._manifest(key)
            if manifest:
                count += 1
                size += manifest[0]
            with self._lock_if_free(key) as held:
                if not held:
                    continue
                too_much = count > 1 and (count > MOST_SETS or size > MOST_BYTES)
                if (too_much or not self._manifest(key)) and not self._is_in_use(key):
                    self._remove(key)
                self._remove_unfinished(key)

    def _manifest(self, key: str) -> tuple[int, list[str]] | None:
        try:
            manifest = json.loads((self.root / key / _MANIFEST).read_bytes())
            return int(manifest["bytes"]), list(manifest["notes"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _read(self, key: str) -> PackageSet | None:
        environment = VirtualEnv(self.root / key)
        manifest = self._manifest(key)
        whole = manifest and environment.site.is_dir() and environment.bin.is_dir()
        return PackageSet(environment, manifest[1]) if manifest and whole else None

    def _join(self, key: str, layer: Path) -> PackageSet | None:
        if found := self._read(key):
            users = self.root / key / "users"
            users.mkdir(exist_ok=True)
            self._is_in_use(key)
            name = hashlib.sha256(os.fsencode(layer)).hexdigest()[:16]
            replace_with_link(users / f"{name}@{os.uname().nodename}", layer)
            (self.root / key / _MANIFEST).touch()
        return found

    def _is_in_use(self, key: str) -> bool:
        """Also forgets the layers that are gone."""
        used = False
        for link in (self.root / key).glob("users/*"):
            if link.name.partition("@")[2] == os.uname().nodename:
                alive = link.exists()
            else:
                alive = time.time() - link.lstat().st_mtime < _OTHER_MACHINE_SECONDS
            if not alive:
                link.unlink()
            used = used or alive
        return used

    def _last_use(self, key: str) -> float:
        try:
            return (self.root / key / _MANIFEST).stat().st_mtime
        except OSError:
            return 0

    def _unfinished(self, key: str) -> Path:
        return self.root / f"{key}.unfinished-{os.urandom(4).hex()}"

    def _remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self.root / key).rename(self._unfinished(key))
        self._remove_unfinished(key)

    def _remove_unfinished(self, key: str) -> None:
        for folder in self.root.glob(f"{key}.unfinished-*"):
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _waiting_for_lock(self, key: str, supervision: Supervision) -> Iterator[None]:
        started = time.monotonic()
        reported = False
        while True:
            with self._lock_if_free(key) as held:
                if held:
                    supervision.restart_clock()
                    yield
                    return
            if not reported and time.monotonic() - started > 4 * POLL_SECONDS:
                supervision.report(_WAITING)
                reported = True
            supervision.check(_WAITING)
            time.sleep(POLL_SECONDS)

    @contextlib.contextmanager
    def _lock_if_free(self, key: str) -> Iterator[bool]:
        path = self.root / f"{key}.lock"
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder removes the file, perhaps after we opened it.
                held = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except (BlockingIOError, FileNotFoundError):
                held = False
            try:
                yield held
            finally:
                if held:
                    path.unlink(missing_ok=True)


def _file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _size(folder: Path) -> int:
    return sum(
        os.lstat(os.path.join(parent, name)).st_size
        for parent, _, names in os.walk(folder)
        for name in names
    )
