"""Keeping a session's working folder and extra modules in step with the settings and the disk."""

from __future__ import annotations

import contextlib
import functools
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from glue_ray_magics.link import transfer_calls as calls
from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.errors import TransferError
from glue_ray_magics.link.transfer_calls import Area

if TYPE_CHECKING:
    from glue_ray_magics.notebook.files.file_sets import File, FileSet, FileSources
    from glue_ray_magics.settings.settings import Settings

_MODULE_SUFFIXES = (".py", ".so")


class SessionFiles:
    """One for each session. With nothing set it costs nothing; with nothing changed, no call."""

    def __init__(self, settings: Settings, caller: Caller, is_local: bool) -> None:
        self._settings = settings
        self._caller = caller
        self._is_local = is_local
        # What the session has, for each area that is in use.
        self._sent: dict[Area, FileSet] = {}
        self._in_place: str | None = None
        self._digests: dict[Area, dict[File, str]] = {}

    def before_cell(self) -> list[str]:
        """Send what has changed, and return notices. After an error the next call tries again."""
        modules = self._settings["extra_py_files"] + self._settings["s3_py_modules"]
        folder, archive = self._settings["working_dir"], self._settings["working_dir_archive"]
        if not (modules or folder or archive or self._sent):
            return []
        from glue_ray_magics.notebook.files.file_sets import folder_files, within_limits

        with _named_by("%extra_py_files or --s3-py-modules"):
            files = self._sources.modules(modules) if modules else None
        notices = self._send(Area.MODULES, files)

        is_first = Area.WORKING_DIR not in self._sent
        with _named_by("%working_dir" if folder else "--working-dir"):
            if not folder:
                files = self._sources.working_folder(archive) if archive else None
            elif self._is_local:
                files = dict(folder_files(Path(folder), _MODULE_SUFFIXES))
            else:
                files = within_limits(folder_files(Path(folder)), folder)
        if folder and self._is_local:
            notices += self._use_in_place(folder, files or {})
        else:
            notices += self._send(Area.WORKING_DIR, files)
        if is_first and archive and folder:
            notices.append(f"--working-dir has no effect, because %working_dir names {folder}.")
        elif is_first and archive and self._is_local:
            notices.append(
                f"Cells run in a copy of {archive} that ends with the session. "
                "Keep what they write there with %download."
            )
        return notices

    @functools.cached_property
    def _sources(self) -> FileSources:
        from glue_ray_magics.notebook.files.file_sets import FileSources

        return FileSources(self._settings)

    def _use_in_place(self, folder: str, modules: FileSet) -> list[str]:
        from glue_ray_magics.notebook.files.transfer_client import Transfer
        from glue_ray_magics.transfer.chunks import Source

        before = self._sent[Area.WORKING_DIR] if folder == self._in_place else None
        if modules == before:
            return []
        changed = [name for name, file in (before or {}).items() if modules.get(name) != file]
        with Transfer(self._caller) as transfer:
            asked = calls.InPlaceArguments(id=transfer.id, in_place=folder, changed=changed)
            calls.UPDATE_FOLDER.ask(self._caller, asked)
            notices = transfer.send(Source([]), lambda size: None)
        self._in_place, self._sent[Area.WORKING_DIR] = folder, modules
        return notices

    def _send(self, area: Area, files: FileSet | None) -> list[str]:
        """None gives the area up."""
        from glue_ray_magics.notebook.files.transfer_client import Transfer
        from glue_ray_magics.notebook.files.transfer_progress import Progress
        from glue_ray_magics.transfer.chunks import Source
        from glue_ray_magics.transfer.file_trees import Entry

        if files == self._sent.get(area):
            return []
        wanted = files or {}
        known = self._digests.get(area, {})
        known = self._digests[area] = {f: known.get(f) or f.digest() for f in wanted.values()}
        digests = {name: known[file] for name, file in wanted.items()}
        compared = calls.CompareArguments(area=area, is_local=self._is_local, digests=digests)
        lacking = calls.COMPARE_FOLDER.ask(self._caller, compared)
        entries = [Entry("", 0, stat.S_IFDIR, 0), *(wanted[name].entry(name) for name in lacking)]
        source = Source([wanted[name].readable() for name in lacking])
        with Transfer(self._caller) as transfer, Progress("Sending files", source.size) as progress:
            asked = calls.CopyArguments(
                id=transfer.id,
                area=area,
                is_local=self._is_local,
                digests=None if files is None else digests,
                entries=entries,
            )
            calls.UPDATE_FOLDER.ask(self._caller, asked)
            notices = transfer.send(source, progress.advance)
        if area is Area.WORKING_DIR:
            self._in_place = None
        if files is None:
            del self._sent[area]
        else:
            self._sent[area] = files
        return notices


@contextlib.contextmanager
def _named_by(setting: str) -> Iterator[None]:
    """These errors come at a cell that says nothing of files, and stop every cell until mended."""
    try:
        yield
    except TransferError as error:
        raise TransferError(f'{error}\nIt comes from {setting}, which "" clears.') from error
