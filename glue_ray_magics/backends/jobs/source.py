"""The part of this package that runs on a cluster, as an archive for Ray's `py_modules`."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_PARTS = ("common", "link", "keras_state", "transfer", "cluster", "train", "legacy")
# Python imports this name as it starts: the one way into a worker that every Ray offers.
_SITE_HOOK = "from glue_ray_magics.cluster.nodes.worker_start import start\n\nstart(__file__)\n"


def source_archive() -> bytes:
    files = [_PACKAGE / "__init__.py"]
    for part in _PARTS:
        files += sorted((_PACKAGE / part).rglob("*"))
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sitecustomize.py", _SITE_HOOK)
        for file in files:
            name = file.relative_to(_PACKAGE.parent)
            if file.is_file() and "__pycache__" not in name.parts:
                archive.writestr(name.as_posix(), file.read_bytes())
    return data.getvalue()
