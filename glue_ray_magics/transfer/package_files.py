"""Requirements that name a local file or folder, made fit for machines that lack it."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from glue_ray_magics.link.errors import PackageError

_PART_BYTES = 4 * 2**20
_LOCAL = re.compile(
    r"(?:[\w.-]+(?P<named_extras>\[[^\]]*\])?\s*@\s*)?(?P<url>file://)?"
    r"(?P<path>/.*?)(?P<extras>\[[\w\s,.-]*\])?"
)
_SENT = re.compile(r"sent:(?P<digest>[0-9a-f]+):(?P<parts>\d+):(?P<name>[^/]+)/(?P<extras>.*)")
_DISTRIBUTION = re.compile(r"(?P<name>.+?)-(?P<version>\d[^-]*)(-.+\.whl|\.tar\.gz)")
_NOT_SOURCE = {".git", ".hg", ".tox", ".ipynb_checkpoints", "__pycache__", "node_modules"}


def send_file(requirement: str, put_part: Callable[[str, int, bytes], object]) -> str:
    """Send what an absolute path names, and return what stands for it. Others stay as they are."""
    local = _LOCAL.fullmatch(requirement)
    if not local:
        return requirement
    path = Path(unquote(local["path"]) if local["url"] else local["path"])
    try:
        is_folder = path.is_dir()
        with _zipped(path) if is_folder else path.open("rb") as file:
            digest = hashlib.sha256()
            while part := file.read(_PART_BYTES):
                digest.update(part)
            file.seek(0)
            parts = 0
            while part := file.read(_PART_BYTES):
                put_part(digest.hexdigest()[:24], parts, part)
                parts += 1
    except OSError as error:
        raise PackageError(f"Cannot send {path} to the cluster: {error}.") from error
    name = f"{path.name}.zip" if is_folder else path.name
    extras = local["extras"] or local["named_extras"] or ""
    return f"sent:{digest.hexdigest()[:24]}:{parts}:{name}/{extras}"


def fetch_file(requirement: str, get_part: Callable[[str, int], bytes | None], folder: Path) -> str:
    """The reverse of `send_file`."""
    sent = _SENT.fullmatch(requirement)
    if not sent:
        return requirement
    path = folder / sent["digest"] / sent["name"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for number in range(int(sent["parts"])):
            if (part := get_part(sent["digest"], number)) is None:
                raise PackageError(f"The cluster no longer holds {path.name}. Start a new session.")
            file.write(part)
    return f"{path}{sent['extras']}"


def name_found_wheels(arguments: list[str]) -> list[str]:
    """pip's arguments, with files in place of pins that a local `--find-links` folder serves."""
    files: dict[str, list[Path]] = {}
    others = []
    for word in arguments:
        option, _, place = word.partition("=")
        folder = Path(unquote(place[len("file://") :]) if place.startswith("file://") else place)
        if option != "--find-links" or not folder.is_dir():
            others.append(word)
            continue
        for path in folder.absolute().iterdir():
            if named := _DISTRIBUTION.fullmatch(path.name):
                pin = f"{re.sub(r'[-_.]+', '-', named['name']).lower()}=={named['version']}"
                files.setdefault(pin, []).append(path)
    # An installer must choose among several files of one version, and needs the folder for that.
    if any(len(files.get(word, ())) > 1 for word in others):
        return arguments
    return [str(files[word][0]) if word in files else word for word in others]


def _zipped(folder: Path) -> IO[bytes]:
    """A source archive. Its dates are fixed, so that the same source finds its cached build."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    with zipfile.ZipFile(file, "w") as archive:
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(
                name
                for name in folders
                if name not in _NOT_SOURCE and not Path(parent, name, "pyvenv.cfg").exists()
            )
            for path in (Path(parent, name) for name in sorted(names)):
                if path.is_file():
                    entry = zipfile.ZipInfo(path.relative_to(folder.parent).as_posix())
                    entry.external_attr = path.stat().st_mode << 16
                    entry.compress_type = zipfile.ZIP_DEFLATED
                    with path.open("rb") as source, archive.open(entry, "w") as target:
                        shutil.copyfileobj(source, target)
    file.seek(0)
    return file
