"""The session's side of the files that workers write and read."""

from __future__ import annotations

import glob
import operator
import os

from glue_ray_magics.train.core.messages import S3, ReadFiles, WriteFiles
from glue_ray_magics.train.driver import storage


def write_files(request: WriteFiles) -> None:
    """The session's side of `Stage.publish`. A reader never sees half of a new file."""
    if request.keep is not None and storage.exists(request.keep):
        raise FileExistsError(f"{request.keep} exists, and overwrite=False was given")
    for name, (offset, content) in request.files.items():
        if offset:
            with open(name, "ab") as file:
                file.write(content)
        else:
            storage.write_atomically(name, operator.methodcaller("write", content))


def read_files(request: ReadFiles) -> dict[str, bytes]:
    """A file, a folder's files, or the index and data files that have this prefix."""
    path, contents = request.path, {}
    if path.startswith(S3):
        urls = [url for url in storage.starting_with(path) if not url.endswith("/")]
        prefixes = (f"{path}/", f"{path}.data-")
        found = [url for url in urls if url in (path, f"{path}.index") or url.startswith(prefixes)]
    else:
        pattern = glob.escape(path)
        found = [path, f"{path}.index", *glob.glob(f"{pattern}.data-*")]
        found = list(filter(os.path.isfile, found + glob.glob(f"{pattern}/**", recursive=True)))
    for name in found:
        with storage.opened(name) as file:
            contents[name] = file.read()
    return contents
