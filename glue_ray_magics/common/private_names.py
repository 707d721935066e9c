"""Looks up other projects' private names, so that one which has moved is an error.

Setting an attribute that its owner no longer reads would otherwise do nothing, and say nothing.
"""

from __future__ import annotations

import importlib
import os
import sys
from dataclasses import dataclass
from typing import Any

from glue_ray_magics.common.versions import version_of

Release = tuple[int, ...]


class MovedNameError(RuntimeError):
    """This release of a project lacks a private name that we need."""


@dataclass(frozen=True)
class Project:
    """One project's names. Only the module that is named for the project calls this.

    A path is `module` or `module:attribute.attribute`. Where a method takes `since`, releases
    before that one may lack the name, and the caller has another way for them.
    """

    title: str
    package: str
    known_good: str  # as in "Use Ray {known_good}"

    def find(self, path: str) -> Any:
        """Imports the module. Raises MovedNameError."""
        module, _, attributes = path.partition(":")
        try:
            found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # the module is there, and lacks something that it imports
            raise self.moved(module) from None
        for name in filter(None, attributes.split(".")):
            if not hasattr(found, name):
                raise self.moved(f"{module}.{attributes}")
            found = getattr(found, name)
        return found

    def require(self, owner: object, *names: str, since: Release = ()) -> bool:
        """Whether the owner has all of these. Raises MovedNameError where it should have."""
        for name in names:
            if not hasattr(owner, name):
                label = getattr(owner, "__name__", type(owner).__name__)
                self.lacks(f"{label}.{name}", since)
                return False
        return True

    def require_module(self, module: str, since: Release = ()) -> bool:
        """As `require`, but by the module's file: importing it could take seconds."""
        for folder in importlib.import_module(self.package).__path__:
            path = os.path.join(folder, *module.split(".")[1:])
            if os.path.isdir(path) or os.path.exists(f"{path}.py"):
                return True
        self.lacks(module, since)
        return False

    def lacks(self, name: str, since: Release = ()) -> None:
        """Called when a name is missing. It returns only for a release before `since`."""
        if version_of(self._version()) >= since:
            raise self.moved(name)

    def moved(self, name: str) -> MovedNameError:
        return MovedNameError(
            f"{self.title} {self._version()} has no {name}, a private name that glue-ray-magics "
            f"needs. Use {self.title} {self.known_good}, or upgrade glue-ray-magics."
        )

    def _version(self) -> str:
        return str(getattr(sys.modules.get(self.package), "__version__", ""))


# The releases that the tests run on: requirements/dev.txt, and those of `make setup-full`.
RAY = Project("Ray", "ray", "2.61 (or 2.4, on a remote cluster)")
IPYKERNEL = Project("ipykernel", "ipykernel", "7.4 or 6.31")
IPYTHON = Project("IPython", "IPython", "9.19 or 8.18")
TENSORFLOW = Project("TensorFlow", "tensorflow", "2.22 or 2.11")
KERAS = Project("Keras", "keras", "3.8 to 3.16, or 2.22 (the tf-keras package) or 2.11")
TORCH = Project("PyTorch", "torch", "2.13")
