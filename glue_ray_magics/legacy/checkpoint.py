"""`ray.air.Checkpoint`: the same data as a dict, a folder, bytes or a URI."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import pyarrow.fs
import ray.train
from ray import cloudpickle

from glue_ray_magics.legacy import checkpoint_files as files
from glue_ray_magics.legacy import folders, notice
from glue_ray_magics.legacy.adapting import load

if TYPE_CHECKING:
    from ray.data import Preprocessor

C = TypeVar("C", bound="Checkpoint")


class Checkpoint(ray.train.Checkpoint):  # type: ignore[misc]
    """Holds a dict, or points to a folder; today's Checkpoint, its base, can only point.

    A user's own folder is pickled with its contents, so that it can go to any node. One that a
    run has stored is pickled as a pointer, since Tune pickles these all the time, and its files
    are fetched from the node that has them when they are needed elsewhere.
    """

    kind: ClassVar[str] = "Checkpoint"

    def __init__(
        self,
        local_path: str | os.PathLike[str] | None = None,
        data_dict: dict[str, Any] | None = None,
        uri: str | None = None,
    ) -> None:
        if sum(source is not None for source in (local_path, data_dict, uri)) != 1:
            raise ValueError("A Checkpoint takes exactly one of local_path, data_dict and uri.")
        filesystem, path = (None, "") if uri is None else _resolve(uri)
        if local_path is not None:
            filesystem, path = pyarrow.fs.LocalFileSystem(), os.path.abspath(local_path)
        super().__init__(path, filesystem)
        self.path: Any = path or None
        self._data = data_dict
        self._description: dict[str, Any] = {}
        self._home_node: str | None = None
        # Holds the preprocessor once one is set, which may be None.
        self._override: tuple[Any, ...] = ()
        if self._is_local() and not os.path.isdir(path):
            raise RuntimeError(
                f"Cannot make a checkpoint from {path}: it is not a folder on this node. "
                "For a single file, give the folder that holds it."
            )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Checkpoint:
        if not isinstance(data, dict):
            raise TypeError(f"Checkpoint.from_dict takes a dict, not {type(data).__name__}.")
        checkpoint = cls(data_dict=dict(data))
        return checkpoint._described(files.checked(data.get(files.METADATA_KEY), "This dict"))

    @classmethod
    def from_bytes(cls, data: bytes) -> Checkpoint:
        try:
            value = files.loads(data)
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"These bytes are not from Checkpoint.to_bytes ({error}).") from None
        return cls.from_dict(value if isinstance(value, dict) else {"bytes_data": value})

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        checkpoint = cls(local_path=path)
        return checkpoint._described(files.read_description(checkpoint.path))

    @classmethod
    def from_uri(cls, uri: str) -> Checkpoint:
        checkpoint = cls(uri=uri)
        return checkpoint._described(files.read_description(checkpoint.path, checkpoint.filesystem))

    @classmethod
    def from_checkpoint(cls: type[C], other: ray.train.Checkpoint) -> C:
        """The same checkpoint as an instance of this class."""
        adopted = Checkpoint.adopt(other)
        return adopted if type(adopted) is cls else adopted._as(cls)

    @staticmethod
    def adopt(checkpoint: ray.train.Checkpoint) -> Checkpoint:
        """One of today's checkpoints with the old methods; one of ours as it is."""
        if isinstance(checkpoint, Checkpoint):
            return checkpoint
        if not isinstance(checkpoint, ray.train.Checkpoint):
            raise TypeError(f"Expected a Checkpoint, not {type(checkpoint).__name__}.")
        adopted = Checkpoint(data_dict={})._at(checkpoint.filesystem, checkpoint.path)
        description = files.read_description(checkpoint.path, checkpoint.filesystem)
        if hasattr(checkpoint, "get_preprocessor"):
            description.setdefault("kind", type(checkpoint).__name__)
            if (preprocessor := checkpoint.get_preprocessor()) is not None:
                adopted.set_preprocessor(preprocessor)
        return adopted._described(description)

    def to_dict(self) -> dict[str, Any]:
        if self._data is not None:
            data = dict(self._data)
        else:
            with self.as_directory() as folder:
                data = files.read_dict(folder)
        if self._override:
            data[files.PREPROCESSOR_KEY] = self._override[0]
        data[files.METADATA_KEY] = self._full_description()
        return data

    def to_bytes(self) -> bytes:
        return bytes(cloudpickle.dumps(self.to_dict()))

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        folder = tempfile.mkdtemp(prefix="checkpoint_") if path is None else os.path.normpath(path)
        os.makedirs(folder, exist_ok=True)
        if self._data is not None:
            files.write_dict(folder, self._data)
        elif not self._is_local():
            source = {"source_filesystem": self.filesystem}
            pyarrow.fs.copy_files(self.path, os.path.abspath(folder), **source)
        elif os.path.isdir(self.path):
            if not os.path.samefile(self.path, folder):
                shutil.copytree(self.path, folder, dirs_exist_ok=True)
        else:
            self._fetch(folder)
        files.upgrade(folder)
        if self._override:
            files.write_preprocessor(folder, self._override[0])
        files.write_description(folder, self._full_description())
        return folder

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """The checkpoint's own folder, or a temporary copy. Treat it as read-only."""
        if self._is_local() and os.path.isdir(self.path):
            yield self.path
        else:
            with self.as_complete_directory() as folder:
                yield folder

    @contextlib.contextmanager
    def as_complete_directory(self) -> Iterator[str]:
        """A temporary copy, which also holds a preprocessor that was set afterwards."""
        with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
            yield self.to_directory(folder)

    def to_uri(self, uri: str) -> str:
        self.store(*_resolve(uri))
        return uri

    def store(self, filesystem: pyarrow.fs.FileSystem, path: str) -> None:
        if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
            self.to_directory(path)
            return
        with self.as_complete_directory() as folder:
            filesystem.create_dir(path)
            pyarrow.fs.copy_files(
                folder, path, destination_filesystem=filesystem, use_threads=False
            )

    def stored_at(
        self, filesystem: pyarrow.fs.FileSystem, path: str, home_node: str | None
    ) -> Checkpoint:
        """A pointer to the copy of this checkpoint that a run has stored."""
        stored = self._at(filesystem, path)
        stored._home_node, stored._override = home_node, ()
        return stored

    def in_memory(self) -> Checkpoint:
        """A copy that needs no disk."""
        return type(self).from_dict(self.to_dict())

    @property
    def uri(self) -> str | None:
        if self.path is None:
            return None
        scheme = {"local": "file", "gcs": "gs"}.get(self.filesystem.type_name)
        return f"{scheme or self.filesystem.type_name}://{self.path}"

    def get_preprocessor(self) -> Preprocessor | None:
        if self._override:
            return self._override[0]
        if self._data is not None:
            return self._data.get(files.PREPROCESSOR_KEY)
        with self.as_directory() as folder:
            return files.read_preprocessor(folder)

    def set_preprocessor(self, preprocessor: Preprocessor | None) -> None:
        self._override = (preprocessor,)

    def with_preprocessor(self, preprocessor: Preprocessor | None) -> Checkpoint:
        changed = self._as(type(self))
        changed.set_preprocessor(preprocessor)
        return changed

    def get_metadata(self) -> dict[str, Any]:
        with self.as_directory() as folder:
            return dict(ray.train.Checkpoint.from_directory(folder).get_metadata())

    def get_internal_representation(self) -> tuple[str, Any]:
        if self._data is not None:
            return "data_dict", self._data
        return ("local_path", self.path) if self._is_local() else ("uri", self.uri)

    # What `Trial.checkpoint` offered, when it was a class of its own.
    @property
    def dir_or_data(self) -> Any:
        return self.get_internal_representation()[1]

    def to_air_checkpoint(self) -> Checkpoint:
        return self

    def __repr__(self) -> str:
        form, value = self.get_internal_representation()
        shown = f"<keys {list(value)}>" if form == "data_dict" else value
        return f"{type(self).__name__}({form}={shown})"

    def __getstate__(self) -> dict[str, Any]:
        travels_whole = self._is_local() and self._home_node is None
        return {**vars(self.in_memory() if travels_whole else self), "format": files.FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        notice.note_use("ray.air.Checkpoint")
        self.__dict__.update(files.checked(state, "This pickle"))

    def _fetch(self, folder: str) -> None:
        if self._home_node is not None and ray.is_initialized():
            with contextlib.suppress(FileNotFoundError, ray.exceptions.TaskUnschedulableError):
                folders.fetch(self._home_node, self.path, folder)
                return
        raise FileNotFoundError(
            f"The checkpoint's folder {self.path} is gone, or on a node that is. "
            "CheckpointConfig(num_to_keep=) deletes all but the best ones."
        )

    def _is_local(self) -> bool:
        return isinstance(self.filesystem, pyarrow.fs.LocalFileSystem)

    def _full_description(self) -> dict[str, Any]:
        return {**self._description, "kind": self.kind, "format": files.FORMAT}

    def _as(self, cls: type[C]) -> C:
        twin = object.__new__(cls)
        twin.__dict__.update(vars(self))
        return twin

    def _at(self, filesystem: pyarrow.fs.FileSystem, path: str) -> Checkpoint:
        moved = self._as(type(self))
        moved.filesystem, moved.path, moved._data = filesystem, path, None
        return moved

    def _described(self, description: dict[str, Any]) -> Checkpoint:
        """Take on the class that the checkpoint was saved as, unless another was asked for."""
        self._description = description
        saved_as = load("model_checkpoints:CLASSES").get(description.get("kind"))
        return self._as(saved_as) if saved_as and type(self) is Checkpoint else self


def _resolve(uri: str) -> tuple[Any, str]:
    if "://" not in uri or uri.startswith("file://"):
        return pyarrow.fs.LocalFileSystem(), os.path.abspath(uri.removeprefix("file://"))
    filesystem, path = pyarrow.fs.FileSystem.from_uri(uri)
    return filesystem, path
