"""Folders, files and archives, local or in S3, as the set of files that a session is to have."""

from __future__ import annotations

import hashlib
import os
import stat
import tarfile
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from glue_ray_magics.backends.s3_files import download_object
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import TransferError
from glue_ray_magics.notebook.files.folder_scan import scan_folder
from glue_ray_magics.transfer.chunks import Memory, Readable, format_size
from glue_ray_magics.transfer.file_trees import Entry, FileToRead, file_errors, is_safe_name

if TYPE_CHECKING:
    from glue_ray_magics.settings.settings import Settings

# Every node fetches all of it, through Ray's own store.
MAX_SET_BYTES = 200 * 2**20
MAX_SET_FILES = 20_000
_ZIP_SUFFIXES = (".zip", ".whl", ".egg")
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


@dataclass(frozen=True)
class File:
    """Two are equal if the content cannot have changed between them."""

    size: int
    mode: int
    modified: int = 0
    changed: int = 0
    path: str = ""
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def on_disk(cls, path: str, status: os.stat_result) -> File:
        return cls(status.st_size, status.st_mode, status.st_mtime_ns, status.st_ctime_ns, path)

    @classmethod
    def in_memory(cls, content: bytes, mode: int = 0) -> File:
        return cls(len(content), stat.S_IFREG | 0o644 | mode & 0o111, content=content)

    def digest(self) -> str:
        with file_errors(f"read {self.path}"):
            content = Path(self.path).read_bytes() if self.content is None else self.content
        return f"{hashlib.sha256(content).hexdigest()[:32]}-{self.mode:o}"

    def entry(self, name: str) -> Entry:
        return Entry(name, self.size, self.mode, self.modified or time.time_ns())

    def readable(self) -> Readable:
        if self.content is None:
            return FileToRead(Path(self.path), self.size, self.modified)
        return Memory(self.content)


FileSet = dict[str, File]


def folder_files(folder: Path, suffixes: tuple[str, ...] = ("",)) -> Iterator[tuple[str, File]]:
    with file_errors(f"read {folder}"):
        for name, entry in scan_folder(folder):
            if name.endswith(suffixes):
                try:
                    yield name, File.on_disk(entry.path, entry.stat())
                except FileNotFoundError:  # such as an editor's temporary file
                    continue


def within_limits(files: Iterable[tuple[str, File]], what: str) -> FileSet:
    result: FileSet = {}
    size = 0
    for name, file in files:
        result[name] = file
        size += file.size
        if size > MAX_SET_BYTES or len(result) > MAX_SET_FILES:
            largest = max(result, key=lambda each: result[each].size)
            raise _too_large(what, f"{largest} has {format_size(result[largest].size)}")
    return result


def _too_large(what: str, example: str) -> TransferError:
    return TransferError(
        f"{what} is more than a session takes, which is {format_size(MAX_SET_BYTES)} in "
        f"{MAX_SET_FILES:,} files ({example}). Leave data out, by .gitignore in a folder, and move "
        "it with %upload or read it from shared storage."
    )


class FileSources:
    """Reads what the settings name. S3 is asked once, and an archive is unpacked once."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._paths: dict[str, Path] = {}
        self._unpacked: dict[str, tuple[File | None, FileSet]] = {}

    def modules(self, items: Iterable[str]) -> FileSet:
        """Laid out so that each item can be imported. An earlier item hides a later one."""
        named = [pair for item in reversed(list(items)) for pair in self._module(item)]
        return within_limits(named, "What %extra_py_files and --s3-py-modules name")

    def working_folder(self, archive: str) -> FileSet:
        files = self._fetched(archive)
        return _below_top_folder(files) or files

    def _module(self, item: str) -> Iterable[tuple[str, File]]:
        if "://" not in item and (path := self._path(item)).is_dir():
            inside = within_limits(folder_files(path), item)
            files = {f"{path.name}/{name}": file for name, file in inside.items()}
        else:
            files = self._fetched(item)
        # Ray strips a lone top folder, and Python's own zip import does not. A folder that is
        # no package may be meant either way.
        inside = _below_top_folder(files)
        return (files if "__init__.py" in inside else {**files, **inside}).items()

    def _path(self, item: str) -> Path:
        """A relative path goes on meaning what it did at first."""
        return self._paths.setdefault(item, Path(os.path.abspath(os.path.expanduser(item))))

    def _fetched(self, item: str) -> FileSet:
        if item.startswith("s3://"):
            if item not in self._unpacked:
                with tempfile.TemporaryDirectory(prefix="glue-ray-") as folder:
                    path = download_object(item, self._settings, Path(folder), MAX_SET_BYTES)
                    self._unpacked[item] = None, _unpack(path, item)
            return self._unpacked[item][1]
        if "://" in item:
            raise TransferError(f"{redact(item)} is neither a path nor an s3:// URL.")
        path = self._path(item)
        with file_errors(f"read {path}"):
            version = File.on_disk(str(path), path.stat())
        if item not in self._unpacked or self._unpacked[item][0] != version:
            self._unpacked[item] = version, _unpack(path, item)
        return self._unpacked[item][1]


def _below_top_folder(files: FileSet) -> FileSet:
    """Empty unless everything is in one folder."""
    tops = {name.partition("/")[:2] for name in files}
    if len(tops) != 1 or not tops.pop()[1]:
        return {}
    return {name.partition("/")[2]: file for name, file in files.items()}


def _unpack(path: Path, shown: str) -> FileSet:
    """An archive's files, or the file itself."""
    damaged = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)
    try:
        with file_errors(f"read {shown}"):
            return within_limits(_checked(_members(path, shown), shown), shown)
    except damaged as error:
        reason = str(error).partition("\n")[0].rstrip(":")
        raise TransferError(f"{shown} cannot be unpacked ({reason}). Pack it again.") from error


def _members(path: Path, shown: str) -> Iterator[tuple[str, File]]:
    def admit(name: str, size: int) -> None:
        if size > MAX_SET_BYTES:
            raise _too_large(shown, f"{name} has {format_size(size)}")

    if path.name.lower().endswith(_ZIP_SUFFIXES):
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                admit(member.filename, member.file_size)
                mode = member.external_attr >> 16
                # Older Windows tools write backslashes.
                name = member.filename.replace("\\", "/")
                if not name.endswith("/") and not stat.S_ISLNK(mode):
                    yield name, File.in_memory(archive.read(member), mode)
    elif path.name.lower().endswith(_TAR_SUFFIXES):
        with tarfile.open(path) as tar:
            for item in tar:
                admit(item.name, item.size)
                if (item.isfile() or item.islnk()) and (file := tar.extractfile(item)):
                    yield item.name, File.in_memory(file.read(), item.mode)
    else:
        admit(path.name, path.stat().st_size)
        yield path.name, File.in_memory(path.read_bytes())


def _checked(members: Iterable[tuple[str, File]], shown: str) -> Iterator[tuple[str, File]]:
    for name, file in members:
        name = name.removeprefix("./")
        if not is_safe_name(name):
            raise TransferError(f"{shown} holds {name!r}, which would lie outside its folder.")
        parts = name.split("/")
        is_litter = {"__MACOSX", "__pycache__", ".DS_Store"}.intersection(parts)
        if not is_litter and not parts[-1].startswith("._"):
            yield name, file
