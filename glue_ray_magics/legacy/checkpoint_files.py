"""A checkpoint as a dict and as a folder, and the way from each to the other.

The file names and keys are Ray 2.4's, so that checkpoints saved on Glue open too. Ours add a
description, `{"format": 1, "kind": ...}`: under METADATA_KEY in a dict, and as a file in a folder.
"""

from __future__ import annotations

import io
import json
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ray import cloudpickle

from glue_ray_magics.legacy import folders, ray_private
from glue_ray_magics.legacy.adapting import load

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem
    from ray.data import Preprocessor

FORMAT = 1
METADATA_KEY = "_metadata"
PREPROCESSOR_KEY = "_preprocessor"
FILES_KEY = "fs_checkpoint"

_DESCRIPTION_FILE = ".air_checkpoint.json"
_DICT_FILE = "dict_checkpoint.pkl"
_PREPROCESSOR_FILE = "_preprocessor"
_OLD_PREPROCESSOR_FILE = "_preprocessor.meta.pkl"
# Ray 2.4's own bookkeeping.
_OLD_FILES = (".metadata.pkl", ".is_checkpoint", ".tune_metadata")


def checked(description: object, where: str) -> dict[str, Any]:
    if not isinstance(description, dict):
        return {}
    version = description.get("format", FORMAT)
    if not isinstance(version, int) or version > FORMAT:
        raise ValueError(
            f"{where} has checkpoint format {version!r}, and this release reads up to {FORMAT}. "
            "Upgrade glue-ray-magics."
        )
    return dict(description)


def read_description(folder: str, filesystem: FileSystem | None = None) -> dict[str, Any]:
    path = f"{folder}/{_DESCRIPTION_FILE}"
    try:
        with filesystem.open_input_stream(path) if filesystem else open(path, "rb") as file:
            text = file.read()
    except FileNotFoundError:
        return {}
    try:
        description = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Use another checkpoint.") from None
    return checked(description, folder)


def write_description(folder: str, description: dict[str, Any]) -> None:
    Path(folder, _DESCRIPTION_FILE).write_text(json.dumps({**description, "format": FORMAT}))


def read_preprocessor(folder: str) -> Preprocessor | None:
    if Path(folder, _PREPROCESSOR_FILE).is_file():
        return _read_pickle(folder, _PREPROCESSOR_FILE)
    return read_dict(folder, with_files=False).get(PREPROCESSOR_KEY) if _is_old(folder) else None


def write_preprocessor(folder: str, preprocessor: Preprocessor | None) -> None:
    path = Path(folder, _PREPROCESSOR_FILE)
    if preprocessor is None:
        path.unlink(missing_ok=True)
    else:
        path.write_bytes(cloudpickle.dumps(preprocessor))


def read_dict(folder: str, *, with_files: bool = True) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for name in (ray_private.TRAINABLE_DICT_FILE, _DICT_FILE):
        if Path(folder, name).is_file():
            data.update(_read_pickle(folder, name))
    known = (_DESCRIPTION_FILE, _DICT_FILE, _PREPROCESSOR_FILE, _OLD_PREPROCESSOR_FILE, *_OLD_FILES)
    if with_files and any(path.name not in known for path in Path(folder).iterdir()):
        data[FILES_KEY] = folders.pack(folder, leave_out=known)
    for name in (_OLD_PREPROCESSOR_FILE, _PREPROCESSOR_FILE):
        if Path(folder, name).is_file():
            data[PREPROCESSOR_KEY] = _read_pickle(folder, name)
    return data


def write_dict(folder: str, data: dict[str, Any]) -> None:
    rest = {k: v for k, v in data.items() if k not in (FILES_KEY, METADATA_KEY, PREPROCESSOR_KEY)}
    if FILES_KEY in data:
        folders.unpack(data[FILES_KEY], folder)
    if rest or FILES_KEY not in data:
        with Path(folder, _DICT_FILE).open("wb") as file:
            cloudpickle.dump(rest, file)
    if data.get(PREPROCESSOR_KEY) is not None:
        write_preprocessor(folder, data[PREPROCESSOR_KEY])


def upgrade(folder: str) -> None:
    """Rewrite the pickles in a copy of one of Ray 2.4's checkpoints as ours."""
    if _is_old(folder):
        data = read_dict(folder, with_files=False)
        Path(folder, _OLD_PREPROCESSOR_FILE).unlink(missing_ok=True)
        write_preprocessor(folder, data.pop(PREPROCESSOR_KEY, None))
        if Path(folder, _DICT_FILE).is_file():
            write_dict(folder, data)


def is_air_checkpoint(folder: str) -> bool:
    """Whether we or Ray 2.4 wrote this folder."""
    return any(Path(folder, name).exists() for name in (_DESCRIPTION_FILE, *_OLD_FILES))


def _is_old(folder: str) -> bool:
    return is_air_checkpoint(folder) and not Path(folder, _DESCRIPTION_FILE).exists()


def loads(pickled: bytes) -> Any:
    """Unpickle the bytes of a checkpoint, ours or Ray 2.4's."""
    ours = b"_CheckpointMetadata" not in pickled
    return (pickle.Unpickler if ours else _OldRayUnpickler)(io.BytesIO(pickled)).load()


def _read_pickle(folder: str, name: str) -> Any:
    unpickler = _OldRayUnpickler if _is_old(folder) else pickle.Unpickler
    with Path(folder, name).open("rb") as file:
        try:
            return unpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{file.name} is damaged ({error}). Use another checkpoint.") from None
        except TypeError as error:
            if not str(error).startswith("code"):
                raise
            raise ValueError(
                f"{file.name} holds a function that another Python pickled, such as a "
                "BatchMapper's. Open it on that Python (Glue's is 3.9), and save the rest again."
            ) from error


class _Bookkeeping:
    """Stands for what Ray 2.4 noted about a checkpoint's class, which we can do without."""

    def __init__(self, *args: object) -> None:
        pass


class _Statistics(dict[str, Any]):
    """Stands for the row of a table in which one of Ray 2.4's preprocessors kept its `stats_`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        row = state["_row"]
        self.update(row.to_pylist()[0] if hasattr(row, "to_pylist") else row.to_dict("records")[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _OldRayUnpickler(pickle.Unpickler):
    """Reads Ray 2.4's pickles, with ours in place of the classes that Ray has dropped."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "ray.air.checkpoint" or (
            module.startswith("ray.train.") and module.endswith("_checkpoint")
        ):
            return _Bookkeeping
        if module.startswith("ray.data.") and name in ("Concatenator", "BatchMapper"):
            return load(f"preprocessors:{name}")
        if module.startswith("ray.data.") and name in ("ArrowRow", "PandasRow"):
            return _Statistics
        return super().find_class(module, name)
