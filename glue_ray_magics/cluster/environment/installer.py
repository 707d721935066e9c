"""Installing, into an empty environment, only what the packages below it lack.

pip sees inherited packages. uv does not, so it is shown a stand-in for each: a .dist-info with the
package's dependencies and no files. It keeps the stand-ins that fit, replaces the others, and has
no way to touch the real packages.
"""

from __future__ import annotations

import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from glue_ray_magics.cluster.environment.failures import (
    image_advice,
    install_error,
    reached_no_index,
)
from glue_ray_magics.cluster.environment.indexes import IndexSettings, cache_home
from glue_ray_magics.cluster.environment.inventory import Distribution, Inventory
from glue_ray_magics.cluster.environment.layer import remove_distribution
from glue_ray_magics.cluster.environment.pip_internals import bundled_pip
from glue_ray_magics.cluster.environment.process import Supervision, run_watched
from glue_ray_magics.cluster.environment.requirements import (
    NUMPY_FOR_TENSORFLOW,
    TENSORFLOW_NAMES,
    Plan,
    broken_dependents,
    missing_keras,
    numpy_clash,
    readable_requirement,
    unmet_by_kept,
)
from glue_ray_magics.cluster.environment.venvs import VirtualEnv
from glue_ray_magics.link.errors import PackageError

_STAND_IN_MARK = "STAND-IN"
_PROGRESS = re.compile(r"\s*(Download|Build|Collecting|Resolved|Prepared|Installing|Bytecode)")
_VALID_VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[\w.]+)?")
_MOST_NOTES = 5

# Given the packages that an install is about to replace, names those that must stay as they are.
Keep = Callable[[set[str]], Collection[str]]


@dataclass
class Request:
    """What `install` is to do, for a session's start or for a `%pip install`."""

    plan: Plan
    options: list[str] = field(default_factory=list)  # those that uv and pip spell alike
    index_options: dict[str, str] = field(default_factory=dict)
    upgrade: bool = False
    reinstall: bool = False
    keep: Keep | None = None

    @property
    def needs_installer(self) -> bool:
        sources = (option.startswith(("--requirement=", "--editable=")) for option in self.options)
        return bool(self.plan.unmet) or any(sources)

    @property
    def needs_nothing(self) -> bool:
        return not self.needs_installer and self.plan.is_met

    def repeatable_options(self) -> list[str]:
        """Those that another machine needs to install the same packages."""
        options = [
            f"--{option}" if option == "no-index" else f"--{option}={value}"
            for option, values in self.index_options.items()
            for value in values.split()
        ]
        return options + ["--no-deps"] * ("--no-deps" in self.options)


@dataclass
class Outcome:
    """What `install` added, and what to tell the user of it."""

    added: list[Distribution]
    notes: list[str]
    kept: Collection[str]  # left as they were, though the installer chose another version


def install(
    request: Request,
    target: VirtualEnv,
    below: Inventory,
    variables: Mapping[str, str],
    supervision: Supervision,
) -> Outcome:
    """Fill `target`, which can be moved afterwards. After a failure the caller removes it."""
    plan = request.plan
    installer = Installer(target, below, variables, request.index_options)
    installer.prepare()
    if request.needs_installer:
        installer.install(request, supervision)
    # Only now is it known which TensorFlow came, and whether one did.
    if _needs_older_numpy(request, _as_imported(target, below), below):
        bounded = replace(plan, unmet=[*plan.unmet, NUMPY_FOR_TENSORFLOW])
        # If something needs the newer NumPy, it stays, and a note says what follows.
        installer.try_to_install(replace(request, plan=bounded), supervision)
    installer.remove_stand_ins()

    added = Inventory([target.site])
    has_tensorflow = any(name in plan.names or added.get(name) for name in TENSORFLOW_NAMES)
    keras = missing_keras(_as_imported(target, below))
    if keras and has_tensorflow and plan.wants_keras_2 and "--no-deps" not in request.options:
        try:
            # Its one dependency is `tensorflow`, which must not join `tensorflow-cpu`.
            installer.install(Request(Plan(unmet=[keras]), ["--no-deps"]), supervision)
        except PackageError as error:
            raise PackageError(
                f"{error}\nThis TensorFlow needs tf-keras for Keras 2. Ask for a TensorFlow that "
                "has one, or use `%keras_version 3`."
            ) from None
    installer.clean_up()

    _drop_ray(target, below)
    kept = _drop_kept(target, below, request.keep) if request.keep else []
    added = Inventory([target.site])
    hides_any = any(below.get(distribution.name) for distribution in added)
    notes = list(broken_dependents(added, below)) if hides_any else []
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"The same goes for {len(notes) - _MOST_NOTES} more packages."]
    notes += unmet_by_kept(added, below, kept)
    clash = numpy_clash(_as_imported(target, below))
    if clash and (has_tensorflow or added.get("numpy")):
        notes.append(clash)
    return Outcome(list(added), notes, kept)


def _as_imported(target: VirtualEnv, below: Inventory) -> Inventory:
    """What the session would find at this point of the install."""
    return Inventory([target.site, *below.paths])


def _needs_older_numpy(request: Request, now: Inventory, below: Inventory) -> bool:
    """Whether TensorFlow is asked for or either package is new, and the two do not go together."""
    if "--no-deps" in request.options or not numpy_clash(now):
        return False
    is_new = (str(now.get(name)) != str(below.get(name)) for name in (*TENSORFLOW_NAMES, "numpy"))
    return request.plan.needs_older_numpy or any(is_new)


def _drop_kept(target: VirtualEnv, below: Inventory, keep: Keep) -> Collection[str]:
    """Not by constraints: to meet them, a resolver goes back to releases that had no bounds yet."""
    hiding = {each.name: each for each in Inventory([target.site]) if below.get(each.name)}
    kept = keep(set(hiding))
    for name in kept:
        remove_distribution(hiding[name], target)
    return kept


def _drop_ray(target: VirtualEnv, below: Inventory) -> None:
    ray, second = below.get("ray"), Inventory([target.site]).get("ray")
    if ray and second:
        if second.version != ray.version:
            raise PackageError(f"That would bring {second}, and the session must keep {ray}.")
        remove_distribution(second, target)


class Installer:
    """uv or pip, aimed at an environment that inherits the packages below."""

    def __init__(
        self,
        target: VirtualEnv,
        below: Inventory,
        variables: Mapping[str, str],
        index_options: Mapping[str, str],
        *,
        prefer_pip: bool = False,
    ) -> None:
        self._target = target
        self._below = below
        self._scratch = target.root / "scratch"
        self._hooks: list[Path] = []
        self.indexes = IndexSettings(variables, index_options)
        self._has_pip = bool(below.get("pip") or bundled_pip())
        prefer_pip = prefer_pip or variables.get("GLUE_RAY_INSTALLER") == "pip"
        self.uv = None if prefer_pip and self._has_pip else _uv(below, variables)
        self.variables = self.indexes.for_uv() if self.uv else self.indexes.for_pip()

    def prepare(self) -> None:
        self._target.create()
        self._scratch.mkdir(mode=0o700)
        self._hooks = self._target.inherit([], self._below.paths)
        # What a killed installer leaves then goes with the rest.
        self.variables["TMPDIR"] = str(self._scratch)
        if self.uv:
            own_cache = self.variables.get("UV_CACHE_DIR") or cache_home(self.variables) / "uv"
            if not can_write(Path(own_cache)):
                self.variables["UV_CACHE_DIR"] = str(self._scratch / "uv")
            for distribution in self._below:
                _write_stand_in(distribution, self._target.site)
        elif not self._below.get("pip") and (wheel := bundled_pip()):
            self.variables["PYTHONPATH"] = str(wheel)

    def command(self, subcommand: str) -> list[str]:
        python = str(self._target.python)
        if self.uv:
            return [self.uv, "pip", subcommand, "--python", python]
        return [python, "-m", "pip", subcommand]

    def install(self, request: Request, supervision: Supervision) -> None:
        plan = request.plan
        wanted = plan.unmet or [each.partition("=")[2] for each in request.options if "=" in each]
        if not (self.uv or self._has_pip):
            raise PackageError(
                f"There is neither uv nor pip to install with. {image_advice(wanted)}"
            )
        command = [*self.command("install"), *self._options(request)]
        # In files, because a requirement's URL may hold a password.
        files = {"-r": [*plan.unmet, *plan.met], "-c": [*plan.constraints, *plan.needed_by_ray]}
        for flag, lines in files.items():
            if lines:
                file = self._scratch / f"requirements{flag}.txt"
                file.write_text("\n".join(lines) + "\n", encoding="utf-8")
                # uv splits the value of -c at spaces.
                command += [flag, file.as_uri() if " " in str(file) else str(file)]

        step = self.indexes.hide_passwords(f"Installing {', '.join(map(_short, wanted))}")
        supervision.report(step)
        # uv asks the index even about packages that it keeps, which files alone can do without.
        may_skip_index = bool(self.uv) and not self.indexes.no_index
        only_files = bool(plan.unmet) and all("file://" in text for text in plan.unmet)
        if may_skip_index and only_files and not request.options:
            if self._failure([*command, "--no-index"], step, supervision) is None:
                return
            may_skip_index = False
        output = self._failure(command, step, supervision)
        if output is None:
            return
        if may_skip_index and reached_no_index(output):
            if self._failure([*command, "--no-index"], step, supervision) is None:
                return
        elif self.indexes.no_index and not self.uv:
            output.append("(Index lookups were disabled.)")
        raise install_error(wanted, output, self._below.get("ray"), plan.needed_by_ray)

    def try_to_install(self, request: Request, supervision: Supervision) -> None:
        try:
            self.install(request, supervision)
        except PackageError:
            supervision.check("Installing")  # raises if it was cancelled, or has run out of time

    def _failure(self, command: list[str], step: str, supervision: Supervision) -> list[str] | None:
        """Run the command, and return the end of its output if it fails."""
        output: deque[str] = deque(maxlen=200)

        def on_line(line: str) -> None:
            if line.startswith(("Using Python ", "Requirement already satisfied")):
                return
            output.append(self.indexes.hide_passwords(line))
            if _PROGRESS.match(line):
                supervision.report(f"{step}: {output[-1].strip()}")

        def check() -> None:
            supervision.check(output[-1].strip() if output else step)

        return list(output) if run_watched(command, self.variables, on_line, check) else None

    def _options(self, request: Request) -> list[str]:
        options = list(request.options)
        if not self.uv:
            options += ["--progress-bar=off", "--no-warn-conflicts", "--no-warn-script-location"]
            options += ["--upgrade"] * request.upgrade + ["--force-reinstall"] * request.reinstall
            return options
        options += ["--compile-bytecode", "--no-progress"] + ["--no-index"] * self.indexes.no_index
        # uv's own --upgrade and --reinstall would take in every dependency.
        for name in sorted(request.plan.names - {"ray"}):
            options += [f"--upgrade-package={name}"] * request.upgrade
            options += [f"--reinstall-package={name}"] * request.reinstall
        return options

    def remove_stand_ins(self) -> None:
        for mark in list(self._target.site.glob(f"*.dist-info/{_STAND_IN_MARK}")):
            shutil.rmtree(mark.parent)

    def clean_up(self) -> None:
        shutil.rmtree(self._scratch)
        for hook in self._hooks:
            hook.unlink()
            for compiled in self._target.site.glob(f"__pycache__/{hook.stem}.*"):
                compiled.unlink()


def can_write(folder: Path) -> bool:
    """Whether the folder can be written, once it has been made."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _uv(below: Inventory, variables: Mapping[str, str]) -> str | None:
    search = variables.get("PATH", os.defpath).split(os.pathsep)
    if package := below.get("uv"):
        search.insert(0, str(package.location.parent.parent.parent.parent / "bin"))
    return shutil.which("uv", path=os.pathsep.join(search))


def _write_stand_in(distribution: Distribution, site: Path) -> None:
    name, version = distribution.name, distribution.version
    if not _VALID_VERSION.fullmatch(version) or not re.fullmatch(r"[a-z0-9-]+", name):
        return  # uv would refuse the whole environment
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    headers: Sequence[str] = [
        "Metadata-Version: 2.1",
        f"Name: {name}",
        f"Version: {version}",
        *(f"Provides-Extra: {extra}" for extra in distribution.extras),
        *(f"Requires-Dist: {readable_requirement(text)}" for text in distribution.requires),
    ]
    names = ("METADATA", "RECORD", _STAND_IN_MARK)
    folder.mkdir()
    (folder / "METADATA").write_text("\n".join(headers) + "\n", encoding="utf-8")
    (folder / "RECORD").write_text("".join(f"{folder.name}/{each},,\n" for each in names))
    (folder / _STAND_IN_MARK).touch()


def _short(requirement: str) -> str:
    return requirement.rpartition("/")[2] if "file://" in requirement else requirement
