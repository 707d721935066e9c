"""A local `%working_dir`, as a Ray worker enters it. Every worker imports this, so it is light."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

from glue_ray_magics.cluster.variable_names import WORKING_DIR


class _WorkingDirFirst:
    """Ray later puts the notebook's folder first on the path, where cells have the working one."""

    @staticmethod
    def find_spec(name: str, package_path: object, target: object = None) -> ModuleSpec | None:
        folder = os.environ.get(WORKING_DIR)
        spec = PathFinder.find_spec(name, [folder]) if folder and package_path is None else None
        return spec if spec and spec.origin else None  # a bare folder hides no module


def enter_working_dir() -> None:
    if os.path.isdir(folder := os.environ.get(WORKING_DIR, "")):
        os.chdir(folder)
        if _WorkingDirFirst not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _WorkingDirFirst)
