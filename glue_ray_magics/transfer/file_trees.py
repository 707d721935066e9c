"""Files and folders as a transfer: listed on one side, and put in place on the other.

The receiver trusts no name that it is sent, and changes nothing until every byte is there.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from glue_ray_magics.link.errors import TransferError
from glue_ray_magics.link.frames import Bytes
from glue_ray_magics.link.transfer_calls import ListedFile, TreeOffer
from glue_ray_magics.transfer.chunks import Sink, Source, format_size, refuse_beyond_limit

MAX_FILES = 100_000
STAGING_PREFIX = ".glue-ray-partial-"
_ABANDONED_SECONDS = 24 * 3600


class Entry(NamedTuple):
    """A file or folder in a tree's list."""

    name: str  # below the tree's top, with slashes; empty for the top itself
    size: int
    mode: int  # with the file's type
    modified: int  # nanoseconds

    @classmethod
    def of(cls, name: str, status: os.stat_result) -> Entry:
        size = 0 if stat.S_ISDIR(status.st_mode) else status.st_size
        return cls(name, size, status.st_mode, status.st_mtime_ns)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


@contextlib.contextmanager
def file_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename and error.filename not in doing else ""
        raise TransferError(f"Cannot {doing}: {error.strerror or error}{where}.") from error


@dataclass
class FileToRead:
    """A `Readable` that fails if its file has changed since it was listed."""

    path: Path
    size: int
    modified: int

    def read(self, start: int, stop: int) -> Bytes:
        with file_errors(f"read {self.path}"), self.path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), stop - start, start)
            now = os.fstat(file.fileno())
        if len(data) < stop - start or (now.st_size, now.st_mtime_ns) != (self.size, self.modified):
            raise TransferError(
                f"{self.path} changed while it was being sent, so nothing was replaced. "
                "Try again once it has been written."
            )
        return data


@dataclass
class _FileToWrite:
    """A `Writable` in the receiver's staging folder."""

    path: Path
    size: int

    def write(self, start: int, data: memoryview) -> None:
        # Never created here, so a chunk that comes after the transfer was given up leaves nothing.
        with file_errors("write the files"), self.path.open("r+b") as file:
            file.seek(start)
            file.write(data)


def offer_tree(top: Path, side: str) -> tuple[TreeOffer, Source]:
    """A description of the file or folder, for `TreeReceiver`, and its bytes."""
    if not os.path.exists(top):
        raise TransferError(f"There is no {top.absolute()} {side}.")
    top = top.absolute()
    entries: list[Entry] = []
    skipped: list[str] = []
    size = 0
    with file_errors(f"read {top}"):
        for name, status in _walk(top, "", ()):
            if status is None:
                skipped.append(name)
                continue
            entries.append(Entry.of(name, status))
            size += entries[-1].size
            refuse_beyond_limit(size, str(top))
            if len(entries) > MAX_FILES:
                raise TransferError(
                    f"{top} holds more than {MAX_FILES:,} files. Pack it into an archive first."
                )
    if not entries:
        raise TransferError(f"{top} is neither a file nor a folder.")
    offer = TreeOffer(entries=entries, skipped=skipped, identity=_identity(top))
    parts = [FileToRead(top / entry.name, entry.size, entry.modified) for entry in entries]
    return offer, Source(parts)


def _walk(
    path: Path, name: str, above: tuple[os.stat_result, ...]
) -> Iterator[tuple[str, os.stat_result | None]]:
    """Links are followed. Broken ones, loops, sockets and the like have no status."""
    status = path.stat() if os.path.exists(path) else None
    if status and stat.S_ISDIR(status.st_mode):
        if any(os.path.samestat(status, folder) for folder in above):
            yield name, None
            return
        yield name, status
        for child in sorted(os.listdir(path)):
            if not child.startswith(STAGING_PREFIX):
                yield from _walk(path / child, f"{name}/{child}".lstrip("/"), (*above, status))
    else:
        yield name, status if status and stat.S_ISREG(status.st_mode) else None


def _identity(path: Path) -> list[str | int] | None:
    """Equal on both sides only if they see the very same file."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return [os.uname().nodename, status.st_dev, status.st_ino, status.st_ctime_ns]
    return None


def is_safe_name(name: str) -> bool:
    """Whether the name stays below the folder that it is joined to."""
    return "\0" not in name and all(part not in ("", ".", "..") for part in name.split("/"))


def choose_destination(offer: TreeOffer, name: str, destination: str) -> Path:
    """Where a tree called `name` goes when the user has typed `destination`, which may be empty."""
    path = Path(destination).expanduser()
    is_folder = Entry(*offer["entries"][0]).is_folder
    # A folder is not put inside an existing one, or running the cell twice would nest it.
    names_a_parent = destination.rpartition("/")[2] in ("", ".", "..", "~")
    if names_a_parent or (os.path.isdir(path) and not is_folder):
        if "/" in name or not is_safe_name(name):
            raise TransferError("That path has no name of its own. Give a destination for it.")
        path /= name
    return Path(os.path.realpath(path))


def is_already_at(offer: TreeOffer, destination: Path) -> bool:
    return bool(offer["identity"] and offer["identity"] == _identity(destination))


class TreeReceiver:
    """Gathers a tree beside its destination, and then moves it in by renaming."""

    def __init__(self, entries: Iterable[ListedFile], destination: Path) -> None:
        self._entries = [Entry(*entry) for entry in entries]
        self._destination = destination
        self._check_entries()
        with file_errors(f"write {destination}"):
            self._check_destination()
            nearest = next(path for path in (destination, *destination.parents) if path.is_dir())
            _remove_abandoned(nearest)
            _require_room(sum(entry.size for entry in self._entries), nearest)
            self._staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=nearest))
            try:
                self.sink = Sink([self._stage(entry) for entry in self._entries])
            except BaseException:
                self.discard()
                raise

    def commit(self) -> None:
        """Files that the destination has and the tree lacks are kept."""
        self.sink.require_whole()
        with file_errors(f"write {self._destination}"):
            self._check_destination()
            for entry in self._entries:
                if not entry.is_folder:
                    self._staged(entry).chmod(entry.mode & 0o777 | 0o600)
                    os.utime(self._staged(entry), ns=(entry.modified, entry.modified))
            self._destination.parent.mkdir(parents=True, exist_ok=True)
            _merge(self._staged(self._entries[0]), self._destination)
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def _staged(self, entry: Entry) -> Path:
        return self._staging / "tree" / entry.name

    def _stage(self, entry: Entry) -> _FileToWrite:
        path = self._staged(entry)
        if entry.is_folder:
            path.mkdir(parents=True, exist_ok=True)
            return _FileToWrite(path, entry.size)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            raise TransferError(
                f"Two files would both be {self._destination / entry.name} on this file system. "
                "Rename one of them."
            ) from None
        return _FileToWrite(path, entry.size)

    def _check_entries(self) -> None:
        if not self._entries or self._entries[0].name or len(self._entries) > MAX_FILES:
            raise TransferError("The other side's list of files is damaged.")
        for entry in self._entries[1:]:
            if not is_safe_name(entry.name):
                raise TransferError(f"{entry.name!r} would lie outside {self._destination}.")
        if any(entry.size < 0 for entry in self._entries):
            raise TransferError("The other side's list of files is damaged.")
        refuse_beyond_limit(sum(entry.size for entry in self._entries), "That")

    def _check_destination(self) -> None:
        if not os.path.lexists(self._destination):
            return
        kinds = {Path(entry.name): entry.is_folder for entry in self._entries}
        kinds.update({folder: True for name in kinds for folder in name.parents})
        for name, is_folder in sorted(kinds.items()):
            path = self._destination / name
            if is_folder and path.is_symlink():
                raise TransferError(
                    f"{path} is a link, and files written through it could land outside "
                    f"{self._destination}. Remove it, or choose another destination."
                )
            if path.exists() and not path.is_symlink() and path.is_dir() != is_folder:
                there, sent = ("file", "folder") if is_folder else ("folder", "file")
                raise TransferError(
                    f"{path} is a {there}, and a {sent} would take its place. Remove it, or "
                    "choose another destination."
                )
            if is_folder and path.exists() and not os.access(path, os.W_OK):
                raise TransferError(f"Cannot write {path}: Permission denied.")


def _merge(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for name in os.listdir(source):
            _merge(source / name, target / name)
    else:
        os.replace(source, target)


def _remove_abandoned(folder: Path) -> None:
    """What a receiver left when it was killed."""
    for staging in folder.glob(f"{STAGING_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - staging.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(staging)


def _require_room(size: int, folder: Path) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise TransferError(
            f"The files need {format_size(size)}, and the disk of {folder} has "
            f"{format_size(free)} free. Make room, or choose another destination."
        )
