"""Requirements that name files: found, fetched and well named before a session sees them."""

from __future__ import annotations

import email
import hashlib
import re
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from glue_ray_magics.backends.s3_files import download_object
from glue_ray_magics.link.errors import GlueRayError, PackageError

if TYPE_CHECKING:
    from glue_ray_magics.settings.settings import Settings

_FILE_REQUIREMENT = re.compile(
    r"(?:(?P<name>[\w.-]+)(?P<named_extras>\[[^\]]*\])?\s*@\s*)?"
    r"(?P<place>.+?)(?P<extras>\[[\w\s,.-]*\])?"
)
_ARCHIVE_SUFFIXES = (".whl", ".tar.gz", ".tgz", ".zip", ".tar.bz2")
_WHEEL_NAME = re.compile(r"[\w.]+-\d[\w.!+]*(-\d\w*)?(-[\w.]+){3}\.whl")


def resolve_wheels(requirements: Sequence[str], settings: Settings, folder: Path) -> list[str]:
    """The same list, with each file as an absolute path. `folder` is made if it is needed."""
    return [_resolve(requirement, settings, folder) for requirement in requirements]


def _resolve(requirement: str, settings: Settings, folder: Path) -> str:
    parts = _FILE_REQUIREMENT.fullmatch(requirement.strip())
    if parts is None:
        return requirement
    place = parts["place"]
    # Two files may have one name.
    own_folder = folder.absolute() / hashlib.sha256(place.encode()).hexdigest()[:8]
    if place.startswith("s3://"):
        path = _download(place, settings, own_folder)
    elif "://" in place or not (place[0] in "/.~" or place.endswith(_ARCHIVE_SUFFIXES)):
        return requirement
    else:
        path = Path(place).expanduser().resolve()
        if not path.exists():
            raise PackageError(f"Cannot install {place}: there is no {path}.")
    if path.suffix == ".whl":
        path = _well_named(path, place, own_folder)
    return f"{path}{parts['extras'] or parts['named_extras'] or ''}"


def _download(url: str, settings: Settings, folder: Path) -> Path:
    if not url.endswith(_ARCHIVE_SUFFIXES):
        raise PackageError(
            f"{url} is not a wheel or a source archive. For plain modules, use %extra_py_files."
        )
    try:
        return download_object(url, settings, folder)
    except GlueRayError as error:
        raise PackageError(str(error)) from error


def _well_named(wheel: Path, shown: str, folder: Path) -> Path:
    """Installers refuse `kit.whl` and `kit-1.0-py3-none-any (1).whl`; the name is also inside."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            info = next(n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/WHEEL", n))
            tags = email.message_from_bytes(archive.read(info)).get_all("Tag") or ["py3-none-any"]
        if _WHEEL_NAME.fullmatch(wheel.name):
            return wheel
        columns = zip(*(tag.strip().split("-") for tag in tags))
        name = [info.removesuffix(".dist-info/WHEEL"), *(".".join(sorted(set(c))) for c in columns)]
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copyfile(wheel, folder / f"{'-'.join(name).replace('/', '_')}.whl"))
    except (zipfile.BadZipFile, StopIteration):
        raise PackageError(
            f"{shown} is not a wheel, or is damaged. Build or fetch it again."
        ) from None
    except OSError as error:
        raise PackageError(f"Cannot install {shown}: {error}.") from error
