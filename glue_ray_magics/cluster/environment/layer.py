"""The session's own writable environment: how it is laid over the others, and what goes in."""

from __future__ import annotations

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import glue_ray_magics
from glue_ray_magics.cluster.environment.inventory import Distribution, Inventory
from glue_ray_magics.cluster.environment.venvs import (
    PATHS_MODULE_NAME,
    VirtualEnv,
    python_source,
    replace_with_link,
)
from glue_ray_magics.link.errors import PackageError

RAY_PIN_FILE = "ray-pin.txt"
_BELOW_FILE = "glue-ray-below.json"

_PIP_SCRIPT = b"""\
from glue_ray_magics.cluster.environment.pip_command import main

raise SystemExit(main())
"""

# Where Ray cannot choose its workers' interpreter, the layer is only on PYTHONPATH, whose .pth
# files Python does not read.
_SITECUSTOMIZE = f"""\
import importlib.machinery, importlib.util, os, sys

import {PATHS_MODULE_NAME}

elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
if hidden and "_glue_ray_hidden_sitecustomize" not in sys.modules:
    sys.modules["_glue_ray_hidden_sitecustomize"] = module = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(module)
"""


def make_layer(
    layer: VirtualEnv, cached: VirtualEnv | None, base: Inventory, startup_module: str | None
) -> None:
    first = [cached.site] if cached else []
    package = Path(glue_ray_magics.__file__).absolute().parent
    if package.is_dir():
        # Not its folder on the path, which would bring its neighbours ahead of the cache. Nor a
        # link: a kept session imports late, and the package may have been upgraded by then.
        _copy_package(package, layer.site / package.name)
    else:
        first.insert(0, package.parent)  # a zip file
    layer.inherit(first, base.paths, startup_module)
    (layer.site / "sitecustomize.py").write_text(_SITECUSTOMIZE, encoding="ascii")
    below = [str(folder) for folder in (*first, *base.paths)]
    (layer.root / _BELOW_FILE).write_text(json.dumps(below), encoding="ascii")

    for script in cached.scripts() if cached else ():
        if (source := python_source(script)) is None:
            replace_with_link(layer.bin / script.name, script)
        else:
            layer.write_script(script.name, source)
    _offer_pip(layer, has_pip=Inventory([*first, *base.paths]).get("pip") is not None)

    ray = base.get("ray")
    pin = layer.root / RAY_PIN_FILE
    pin.write_text(f"ray=={ray.version}\n" if ray else "# There is no Ray to hold.\n")
    # For `python -m pip`, which goes to the real pip where there is one.
    (layer.root / "pip.conf").write_text(f"[install]\nconstraint = {pin.as_uri()}\nuser = false\n")


def _copy_package(package: Path, target: Path) -> None:
    """Files keep their dates, so their bytecode stays valid. Folders stay ours to remove."""
    for folder, _, names in os.walk(package):
        copy = target / Path(folder).relative_to(package)
        copy.mkdir(exist_ok=True)
        for name in names:
            if ".pyc." not in name:  # another process is writing that one
                shutil.copy2(Path(folder, name), copy)


def _offer_pip(layer: VirtualEnv, *, has_pip: bool) -> None:
    for name in ("pip", "pip3", f"pip3.{sys.version_info.minor}"):
        layer.write_script(name, _PIP_SCRIPT)
    if not has_pip:
        (layer.site / "pip").mkdir(exist_ok=True)
        (layer.site / "pip" / "__main__.py").write_bytes(_PIP_SCRIPT)


def current_layer() -> tuple[VirtualEnv, Inventory]:
    """The layer that this process runs in, and every package that it sees."""
    layer = VirtualEnv(Path(sys.prefix))
    try:
        below = json.loads((layer.root / _BELOW_FILE).read_text(encoding="ascii"))
    except FileNotFoundError:
        raise PackageError(
            f"{sys.executable} is not a session's Python, so nothing is installed into it."
        ) from None
    return layer, Inventory([layer.site, *map(Path, below)])


def merge_into(layer: VirtualEnv, staged: VirtualEnv) -> None:
    """Move finished packages into the layer, in place of its own versions of them."""
    present = Inventory([layer.site])
    for distribution in Inventory([staged.site]):
        if old := present.get(distribution.name):
            remove_distribution(old, layer)
    for script in list(staged.scripts()):
        if script.name.rstrip("0123456789.") == "pip":
            continue
        if (source := python_source(script)) is None:
            os.replace(script, layer.bin / script.name)
        else:
            layer.write_script(script.name, source)
    _move_tree(staged.site, layer.site)
    for name in ("share", "etc", "include"):
        if (staged.root / name).is_dir():
            _move_tree(staged.root / name, layer.root / name)


def _move_tree(source: Path, target: Path) -> None:
    if target.is_symlink():
        return  # our own package, which must stay as the notebook sent it
    if not (source.is_dir() and target.is_dir()):
        os.replace(source, target)
        return
    for child in list(source.iterdir()):
        _move_tree(child, target / child.name)


def remove_distribution(distribution: Distribution, environment: VirtualEnv) -> None:
    """Delete what the package's RECORD lists, as far as it lies within `environment`."""
    root = environment.root.resolve()
    site = environment.site.resolve()
    record = distribution.location / "RECORD"
    rows = record.read_text(encoding="utf-8").splitlines() if record.exists() else []
    folders: set[Path] = set()
    for row in filter(None, csv.reader(rows)):
        folder = (site / row[0]).parent.resolve()
        if folder.is_relative_to(root):
            (folder / os.path.basename(row[0])).unlink(missing_ok=True)
            folders.update(each for each in (folder, *folder.parents) if site in each.parents)
    shutil.rmtree(distribution.location, ignore_errors=True)
    # An empty folder would still import, as a namespace package.
    for folder in sorted(folders, reverse=True):
        if folder.is_dir() and set(os.listdir(folder)) <= {"__pycache__"}:
            shutil.rmtree(folder)
