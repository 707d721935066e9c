"""The session's end of `%working_dir` and `%extra_py_files`: see notebook/files/working_dir.py.

Workers get a change through their runtime env, which makes Ray start new ones.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from glue_ray_magics.cluster.environment.indexes import BASE_PREFIX
from glue_ray_magics.cluster.folder_copies import FolderCopies, forget_bytecode
from glue_ray_magics.cluster.kernel.transfers.module_reload import imported_from, reload_changed
from glue_ray_magics.cluster.kernel.transfers.open_transfers import Opening
from glue_ray_magics.cluster.kernel.transfers.ray_packages import RayPackages
from glue_ray_magics.cluster.variable_names import WORKING_DIR
from glue_ray_magics.common import surroundings
from glue_ray_magics.link.errors import TransferError
from glue_ray_magics.link.transfer_calls import (
    Area,
    CompareArguments,
    CopyArguments,
    InPlaceArguments,
    Opened,
)
from glue_ray_magics.transfer.chunks import Sink
from glue_ray_magics.transfer.file_trees import TreeReceiver, file_errors

_MOST_NAMED = 5


class _Update:
    """Receives an area's new files, with work to do before and after they are moved in."""

    def __init__(
        self, files: TreeReceiver | None, before: Callable[[], None], after: Callable[[], list[str]]
    ) -> None:
        self._files = files
        self._before = before
        self._after = after
        self.sink = files.sink if files else Sink([])

    def commit(self) -> list[str]:
        self.sink.require_whole()
        with file_errors("update the session's folder"):
            self._before()
            if self._files:
                self._files.commit()
            return self._after()

    def discard(self) -> None:
        if self._files:
            self._files.discard()


class SessionFolders:
    """Answers COMPARE_FOLDER and UPDATE_FOLDER, and puts the folders on the path."""

    def __init__(self, home: Path, namespace: dict[str, Any]) -> None:
        self._home = home
        self._namespace = namespace
        self._in_use: dict[Area, Path] = {}
        self._packages = {area: RayPackages() for area in Area}

    def compare(self, given: CompareArguments) -> list[str]:
        """Which of these files must be sent."""
        return self._copies(given).lacking(given["digests"])

    def open_update(self, given: CopyArguments | InPlaceArguments) -> Opening[Opened]:
        if "in_place" in given:
            use = functools.partial(self._use_in_place, Path(given["in_place"]), given["changed"])
            return Opening({}, receiver=_Update(None, lambda: None, use))

        copies = self._copies(given)
        digests = given["digests"] or {}
        sent = {entry[0]: digests[entry[0]] for entry in given["entries"][1:]}
        gone = [name for name in copies.digests if name not in digests]
        changed = [*gone, *(name for name in sent if name in copies.digests)]

        def finish() -> list[str]:
            copies.add(sent)
            return self._use_copies(given, copies, changed)

        # A file that became a folder, or the reverse, would stand in the way.
        new_folders = {folder for name in sent for folder in _folders_of(name)}
        copies.remove(n for n in gone if n in new_folders or _folders_of(n) & sent.keys())
        files = TreeReceiver(given["entries"], copies.folder)
        update = _Update(files, lambda: copies.remove({*gone} & {*copies.digests}), finish)
        return Opening({}, receiver=update)

    def _copies(self, given: CompareArguments | CopyArguments) -> FolderCopies:
        # On this machine the session's own folder is the notebook's, which must stay as it is.
        if given["area"] == Area.WORKING_DIR and not given["is_local"]:
            return FolderCopies(self._home)
        return FolderCopies(self._private / given["area"])

    @functools.cached_property
    def _private(self) -> Path:
        """In the session's own environment, which is removed however the session ends."""
        is_layer = os.environ.get(BASE_PREFIX, sys.prefix) != sys.prefix
        folder = tempfile.mkdtemp(prefix="files-", dir=sys.prefix if is_layer else None)
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return Path(folder).resolve()

    def _use_in_place(self, folder: Path, changed: list[str]) -> list[str]:
        folder = folder.resolve()
        notices = self._use(Area.WORKING_DIR, folder, changed, is_copied=False)
        _tell_workers(lambda: _shared_folder(folder))
        return notices

    def _use_copies(
        self, given: CopyArguments, copies: FolderCopies, changed: list[str]
    ) -> list[str]:
        area = Area(given["area"])
        folder = None if given["digests"] is None else copies.folder
        notices = self._use(area, folder, changed, is_copied=True)
        # A notebook is saved every few minutes, and each new package means new workers.
        names = [name for name in copies.digests if not name.endswith(".ipynb")]

        def changes() -> dict[str, Any]:
            if area is Area.WORKING_DIR and given["is_local"]:
                return _shared_folder(folder)
            uri = self._packages[area].publish(copies.folder, names) if names else None
            if area is Area.WORKING_DIR:
                return {"working_dir": uri}
            return {"py_modules": uri and [uri]}

        _tell_workers(changes)
        return notices

    def _use(
        self, area: Area, folder: Path | None, changed: Collection[str], is_copied: bool
    ) -> list[str]:
        notices = []
        earlier = self._in_use.get(area)
        if folder != earlier:
            if area is Area.WORKING_DIR:
                os.chdir(folder or self._home)
                surroundings.here().home = os.getcwd()
            if earlier:
                notices += self._leave(area, earlier)
            if folder:
                self._in_use[area] = folder
                sys.path.insert(0, str(folder))
                surroundings.here().provide(str(folder))
        importlib.invalidate_caches()
        if folder is None or not changed:
            return notices
        for name in changed:
            forget_bytecode(folder / name)
        files = {folder / name for name in changed}
        notices += reload_changed(self._in_use.values(), files, self._namespace)
        if modules := sorted(name for name in changed if name.endswith(".py")):
            for file in modules:
                module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
                surroundings.here().modules.note_edit(module, is_copied)
            more = f" and {len(modules) - _MOST_NAMED} more" if len(modules) > _MOST_NAMED else ""
            notices.append(
                f"{', '.join(modules[:_MOST_NAMED])}{more} changed. New tasks and actors get the "
                "new code; objects and actors that exist keep the old."
            )
        return notices

    def _leave(self, area: Area, folder: Path) -> list[str]:
        del self._in_use[area]
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        # Otherwise they would hide the new folder's modules of the same names.
        stale = [name for name in imported_from([folder]) if not name.startswith("glue_ray_magics")]
        for name in stale:
            del sys.modules[name]
        names = ", ".join(sorted({name.partition(".")[0] for name in stale}))
        return [f"Stale until imported again: {names}."] if stale else []


def _folders_of(name: str) -> set[str]:
    return set(map(str, Path(name).parents))


def _shared_folder(folder: Path | None) -> dict[str, Any]:
    """For workers on this machine, which need no copy."""
    search = [str(folder or ""), os.environ.get("PYTHONPATH", "")]
    variables = {
        WORKING_DIR: str(folder or ""),
        f"{WORKING_DIR}_VERSION": uuid.uuid4().hex,
        "PYTHONPATH": os.pathsep.join(filter(None, search)),
    }
    return {"env_vars": variables}


def _tell_workers(changes: Callable[[], dict[str, Any]]) -> None:
    import ray

    from glue_ray_magics.cluster.kernel.ray_connection import extend_runtime_env

    # Storing a package needs Ray, and the cell that would reconnect comes after this.
    was_connected = ray.is_initialized()
    try:
        if not was_connected:
            ray.init()
        extend_runtime_env(changes())
    except Exception as error:
        raise TransferError(f"Could not give the files to Ray's workers: {error}") from error
    finally:
        if not was_connected:
            ray.shutdown()
