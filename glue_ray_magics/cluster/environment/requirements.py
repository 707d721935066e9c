"""What a list of requirements means here, and whether the installed packages already meet it."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from glue_ray_magics.cluster.environment.inventory import Distribution, Inventory, canonical_name
from glue_ray_magics.cluster.environment.pip_internals import parse_requirement
from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import PackageError

if TYPE_CHECKING:
    from packaging.requirements import Requirement

TENSORFLOW_NAMES = ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-aarch64")
_FIRST_TENSORFLOW_WITH_KERAS_3 = (2, 16)
# TensorFlow sets an attribute on `numpy.issubdtype`, which is built in from NumPy 2.6 on. Its own
# metadata admits that NumPy, so an installer would choose it.
_FIRST_NUMPY_THAT_BREAKS_TENSORFLOW, _LAST_TENSORFLOW_THAT_IT_BREAKS = (2, 6), (2, 22)
NUMPY_FOR_TENSORFLOW = "numpy<{}.{}".format(*_FIRST_NUMPY_THAT_BREAKS_TENSORFLOW)
_RAY_ML_EXTRAS = {"data", "train", "tune"}
_ARCHIVE_SUFFIXES = (".whl", ".tar.gz", ".tgz", ".zip", ".tar.bz2")
_PLAIN_REQUIREMENT = re.compile(r"[\w.-]+(\[[\w,-]*\])?(,?[<>=!~]=?\d[\d.]*)* ?(;.*)?")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)


class Fit(enum.IntEnum):
    """How well what is installed meets a requirement. The worst of its parts counts."""

    UNMET = 0
    # The package is there, and one of its dependencies has a version that it does not admit.
    # Images are often built so on purpose, and are left as they are.
    STRAINED = 1
    MET = 2


@dataclass
class Plan:
    """Requirements, sorted by `plan_install` into what to install and what must not change."""

    unmet: list[str] = field(default_factory=list)
    met: list[str] = field(default_factory=list)  # to stay met, with their dependencies
    constraints: list[str] = field(default_factory=list)
    needed_by_ray: list[str] = field(default_factory=list)  # further constraints
    names: set[str] = field(default_factory=set)  # the packages asked for by name
    wants_keras_2: bool = True
    keras: str | None = None  # the tf-keras that the installed TensorFlow lacks
    needs_older_numpy: bool = False  # for the installed TensorFlow, which is asked for

    @property
    def is_met(self) -> bool:
        return not (self.unmet or self.keras or self.needs_older_numpy)


def plan_install(
    texts: Sequence[str], installed: Inventory, variables: Mapping[str, str], *, anew: bool = False
) -> Plan:
    """With `anew`, as for an upgrade, only Ray counts as installed."""
    plan = Plan()
    checker = _Checker(installed)
    ray = installed.get("ray")
    ray_extras = {""}
    for text in map(str.strip, texts):
        requirement = _parse(text)
        if requirement is None:
            plan.unmet.append(_located(text))
            continue
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        name = canonical_name(requirement.name)
        plan.names.add(name)
        if name == "ray" and ray:
            _fit_to_ray(requirement, ray)
            ray_extras |= requirement.extras
        fit = Fit.UNMET if anew and name != "ray" else checker.fit(requirement)
        if fit is Fit.STRAINED or (fit is Fit.MET and name == "ray"):
            plan.constraints.append(f"{name}{requirement.specifier}")
        else:
            (plan.met if fit is Fit.MET else plan.unmet).append(str(requirement))
    plan.wants_keras_2 = wants_keras_2(variables) and "tf-keras" not in plan.names
    if plan.wants_keras_2 and plan.names.intersection(TENSORFLOW_NAMES):
        plan.keras = missing_keras(installed)
    if plan.names.intersection(TENSORFLOW_NAMES):
        plan.needs_older_numpy = bool(numpy_clash(installed))
    if ray:
        plan.constraints.append(f"ray=={ray.version}")
        plan.needed_by_ray = sorted(set(_bounds_in_force(ray, ray_extras, installed)))
    return plan


def _bounds_in_force(ray: Distribution, extras: set[str], installed: Inventory) -> Iterator[str]:
    for extra in extras:
        for needed in dependencies(ray, extra):
            found = installed.get(needed.name)
            if needed.specifier and found and admits(needed, found):
                yield f"{found.name}{needed.specifier}"


def wants_keras_2(variables: Mapping[str, str]) -> bool:
    return variables.get("TF_USE_LEGACY_KERAS", "1").lower() not in ("0", "false")


def missing_keras(installed: Inventory) -> str | None:
    """The tf-keras that the installed TensorFlow needs for Keras 2, unless it is there."""
    tensorflow = _tensorflow(installed)
    if tensorflow is None or (series := _series(tensorflow)) < _FIRST_TENSORFLOW_WITH_KERAS_3:
        return None
    keras = installed.get("tf-keras")
    if keras and _series(keras) == series:
        return None
    return f"tf-keras=={series[0]}.{series[1]}.*"


def numpy_clash(installed: Inventory) -> str | None:
    """What to tell the user, if the installed TensorFlow cannot be imported with this NumPy."""
    tensorflow, numpy = _tensorflow(installed), installed.get("numpy")
    if not tensorflow or _series(tensorflow) > _LAST_TENSORFLOW_THAT_IT_BREAKS:
        return None
    if not numpy or _series(numpy) < _FIRST_NUMPY_THAT_BREAKS_TENSORFLOW:
        return None
    return f"{tensorflow} cannot be imported with {numpy}. Ask for {NUMPY_FOR_TENSORFLOW}."


def _tensorflow(installed: Inventory) -> Distribution | None:
    return next(filter(None, map(installed.get, TENSORFLOW_NAMES)), None)


def local_path(text: str) -> Path | None:
    """The file or folder on this machine that a requirement names, if it names one."""
    location = re.sub(r"^[\w.-]+(\[[^\]]*\])?\s*@\s*", "", text.strip())
    if location.startswith("file:"):
        return Path(unquote(urlsplit(location).path))
    if _URL.match(location):
        return None
    location = re.sub(r"\[[\w\s,.-]*\]$", "", location)
    if location.startswith(("/", ".", "~")) or location.endswith(_ARCHIVE_SUFFIXES):
        return Path(location).expanduser().absolute()
    return Path(location).absolute() if "/" in location and Path(location).is_dir() else None


def readable_requirement(text: str) -> str:
    """A line of a package's metadata, without its versions if they break today's rules."""
    if _PLAIN_REQUIREMENT.fullmatch(text):  # parsing every line of every package takes long
        return text
    try:
        parse_requirement(text)
    except ValueError:
        requirement, semicolon, marker = text.partition(";")
        return re.split(r"[^\w.-]", requirement)[0] + semicolon + marker
    return text


def broken_dependents(added: Inventory, below: Inventory) -> Iterator[str]:
    """Say which of the packages below do not admit a version that now hides their own."""
    for dependent in below:
        if added.get(dependent.name):
            continue
        for needed in dependencies(dependent, ""):
            new = added.get(needed.name)
            if new and below.get(needed.name) and not admits(needed, new):
                yield f"{dependent} needs {needed.name}{needed.specifier}, and now has {new}."


def unmet_by_kept(added: Inventory, below: Inventory, kept: Collection[str]) -> Iterator[str]:
    """Say which of the new packages do not admit a version that was kept."""
    for dependent in added if kept else ():
        for needed in dependencies(dependent, ""):
            old = below.get(needed.name)
            if old and old.name in kept and not admits(needed, old):
                yield (
                    f"{dependent} asks for {needed.name}{needed.specifier}, and gets {old}, which "
                    "is already imported."
                )


def _parse(text: str) -> Requirement | None:
    """None for a bare path or URL, whose package has no name until it is opened."""
    if text.startswith("-") or "\n" in text or "\r" in text:
        raise PackageError(f"{redact(text)!r} is not a package. Give names, URLs or paths.")
    is_named_url = re.match(r"[\w.-]+(\[[^\]]*\])?\s*@", text)
    if not is_named_url and (_URL.match(text) or local_path(text)):
        return None
    try:
        return parse_requirement(text)
    except ValueError:
        raise PackageError(
            f"{redact(text)!r} is not a requirement. Write a name, with a version if you need one, "
            "as in pandas or pandas==2.2.3, or the path or URL of a wheel."
        ) from None


def _located(text: str) -> str:
    """A bare path or URL, in the form that both installers read from a file."""
    path = local_path(text)
    if path is None:
        return text
    if not path.exists():
        raise PackageError(f"There is no {path} on the machine where the session runs.")
    extras = re.search(r"\[[\w\s,.-]*\]$", text)
    if not extras:
        return path.as_uri()
    if path.suffix == ".whl":
        return f"{path.name.split('-')[0]}{extras[0]} @ {path.as_uri()}"
    return f"{path}{extras[0]}"


def _fit_to_ray(requirement: Requirement, ray: Distribution) -> None:
    if requirement.url or not admits(requirement, ray):
        raise PackageError(
            f"{redact(str(requirement))} cannot be met: the session runs Ray {ray.version}, and "
            "every node must have that very version. Leave the version out, or use an environment "
            "or a cluster that has the Ray you need."
        )
    extras = set(map(canonical_name, requirement.extras))
    if extras & {"ml", "air"}:
        # Ray 2.7 ended AIR. The extra of that name lives on, and mostly adds Ray Serve.
        own = "air" in ray.extras and _series(ray) < (2, 7)
        requirement.extras = extras - {"ml", "air"} | ({"air"} if own else _RAY_ML_EXTRAS)


def _series(distribution: Distribution) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", distribution.version)[:2]))


def admits(requirement: Requirement, distribution: Distribution) -> bool:
    try:
        specifier = requirement.specifier
        return not specifier or specifier.contains(distribution.version, prereleases=True)
    except ValueError:  # a version from before there were rules for them
        return False


def dependencies(distribution: Distribution, extra: str) -> Iterator[Requirement]:
    """What the package always needs or, given an extra, what that adds."""
    for text in distribution.requires:
        marker = text.partition(";")[2]
        # Parsing is the slow part, and most lines belong to other extras.
        if ("extra" in marker) != bool(extra) or extra not in canonical_name(marker):
            continue
        try:
            needed = parse_requirement(text)
            spellings = {extra, extra.replace("-", "_")}
            if not needed.marker or any(needed.marker.evaluate({"extra": s}) for s in spellings):
                yield needed
        except ValueError:
            continue


class _Checker:
    """Finds a requirement's `Fit`, through all of its dependencies."""

    def __init__(self, installed: Inventory) -> None:
        self._installed = installed
        self._fits: dict[tuple[str, str], Fit] = {}

    def fit(self, requirement: Requirement) -> Fit:
        found = self._installed.get(requirement.name)
        if requirement.url or not found or not admits(requirement, found):
            return Fit.UNMET
        return self._fit_of_dependencies(found, requirement)

    def _fit_of_dependencies(self, found: Distribution, requirement: Requirement) -> Fit:
        extras = ["", *map(canonical_name, requirement.extras)]
        return min(self._fit_of_extra(found, extra) for extra in extras)

    def _fit_of_extra(self, distribution: Distribution, extra: str) -> Fit:
        key = (distribution.name, extra)
        if key not in self._fits:
            fit = self._fits[key] = Fit.MET  # packages may need each other
            for needed in dependencies(distribution, extra):
                found = self._installed.get(needed.name)
                if found is None:
                    fit = Fit.UNMET
                    break
                if not admits(needed, found):
                    fit = min(fit, Fit.UNMET if extra else Fit.STRAINED)
                fit = min(fit, self._fit_of_dependencies(found, needed))
            self._fits[key] = fit
        return self._fits[key]
