"""The session's side of the files that workers write and read."""

from __future__ import annotations

import glob
import os
import uuid
from pathlib import Path
from typing import Any, Callable

from glue_ray_magics.train.core.messages import ReadFiles, WriteFiles


def write_files(request: WriteFiles) -> None:
    """The session's side of `Stage.publish`. A reader never sees half of a new file."""
    if request.keep is not None and os.path.exists(request.keep):
        raise FileExistsError(f"{request.keep} exists, and overwrite=False was given")
    for name, (offset, content) in request.files.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if offset:
            with path.open("ab") as file:
                file.write(content)
        else:
            write_atomically(path, lambda file, content=content: file.write(content))  # type: ignore[misc]


def read_files(request: ReadFiles) -> dict[str, bytes]:
    """A file, a folder's files, or the index and data files that have this prefix."""
    pattern = glob.escape(request.path)
    found = [request.path, f"{request.path}.index", *glob.glob(f"{pattern}.data-*")]
    found += glob.glob(f"{pattern}/**", recursive=True)
    return {name: Path(name).read_bytes() for name in found if os.path.isfile(name)}


def write_atomically(path: Path, write: Callable[[Any], Any]) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
