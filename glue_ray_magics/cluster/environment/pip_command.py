"""`pip` inside a session: it changes the session's layer and nothing else."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from glue_ray_magics.cluster.environment.failures import disk_errors
from glue_ray_magics.cluster.environment.installer import Installer, Keep, install
from glue_ray_magics.cluster.environment.inventory import Inventory, canonical_name
from glue_ray_magics.cluster.environment.layer import (
    current_layer,
    merge_into,
    remove_distribution,
)
from glue_ray_magics.cluster.environment.own_cuda import is_tensorflow
from glue_ray_magics.cluster.environment.pip_arguments import read_install
from glue_ray_magics.cluster.environment.process import Supervision
from glue_ray_magics.cluster.environment.venvs import VirtualEnv
from glue_ray_magics.link.errors import PackageError

_TIMEOUT_SECONDS = 3600


@dataclass
class Change:
    """What a `%pip` command did, so that the kernel and the other nodes can follow."""

    requirements: list[str] = field(default_factory=list)  # arguments that repeat it elsewhere
    replaced: set[str] = field(
        default_factory=set
    )  # packages that are now another version, or gone
    path_files: list[Path] = field(default_factory=list)  # new .pth files
    tensorflow: list[str] = field(default_factory=list)  # the requirements for it, as typed


def run_pip(
    arguments: Sequence[str], say: Callable[[str], None], keep: Keep | None = None
) -> Change:
    """Run `install` or `uninstall` in this process's layer. Raises PackageError."""
    subcommand, rest = split_subcommand(arguments)
    with disk_errors():
        return _install(rest, say, keep) if subcommand == "install" else _uninstall(rest, say)


def split_subcommand(arguments: Sequence[str]) -> tuple[str, list[str]]:
    rest = list(arguments)
    subcommand = next((word for word in rest if not word.startswith("-")), "")
    if subcommand:
        rest.remove(subcommand)
    return subcommand, rest


def changes_packages(arguments: Sequence[str]) -> bool:
    subcommand, rest = split_subcommand(arguments)
    return subcommand in ("install", "uninstall") and not {"-h", "--help"}.intersection(rest)


def _install(arguments: Sequence[str], say: Callable[[str], None], keep: Keep | None) -> Change:
    with _staging() as staged:
        layer, visible = current_layer()
        request, quiet = read_install(arguments, visible, os.environ)
        request.keep = keep
        report = (lambda line: None) if quiet else say
        if request.needs_nothing:
            report("Already installed: " + ", ".join(sorted(request.plan.names)))
            return Change()
        supervision = Supervision(report, threading.Event(), _TIMEOUT_SECONDS)
        outcome = install(request, staged, visible, os.environ, supervision)
        change = Change(
            requirements=[text for text in request.plan.unmet if "://" in text],
            replaced={added.name for added in outcome.added if visible.get(added.name)},
            path_files=[layer.site / file.name for file in staged.site.glob("*.pth")],
            tensorflow=list(filter(is_tensorflow, request.plan.unmet)),
        )
        change.requirements += [
            f"{added.name}=={added.version}"
            for added in outcome.added
            if not (added.location / "direct_url.json").exists()
        ]
        if change.requirements:
            change.requirements += request.repeatable_options()
            # Or another node would replace what was kept here.
            change.requirements += ["--no-deps"] * bool(outcome.kept)
        _uninterrupted(lambda: merge_into(layer, staged))
    report("Installed " + (", ".join(map(str, outcome.added)) or "nothing new") + ".")
    for note in outcome.notes:
        say(note)
    return change


def _uninstall(arguments: Sequence[str], say: Callable[[str], None]) -> Change:
    names = [word for word in arguments if word not in ("-y", "--yes", "-q", "-qq", "--quiet")]
    if not names or any(name.startswith("-") for name in names):
        raise PackageError("In a session, pip uninstall takes the names of packages, and -y.")
    with _staging():
        layer, visible = current_layer()
        own = Inventory([layer.site])
        if kept := [name for name in names if visible.get(name) and not own.get(name)]:
            raise PackageError(
                f"{', '.join(kept)} cannot be uninstalled: a session removes only what `%pip "
                "install` added to it. To use another version, install that one over it."
            )
        for name in dict.fromkeys(map(canonical_name, names)):
            if distribution := own.get(name):
                remove_distribution(distribution, layer)
            say(f"Uninstalled {distribution}." if distribution else f"{name} is not installed.")
    return Change(replaced={canonical_name(name) for name in names if own.get(name)})


def _uninterrupted(work: Callable[[], None]) -> None:
    """Interrupts reach only the main thread, and this waits for the work before raising one."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@contextlib.contextmanager
def _staging() -> Iterator[VirtualEnv]:
    """An empty environment on the layer's own disk, for one command at a time."""
    layer, _ = current_layer()
    with (layer.root / "pip.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        folder = tempfile.mkdtemp(prefix="staging-", dir=layer.root)
        try:
            yield VirtualEnv(Path(folder))
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _inspect(arguments: Sequence[str]) -> int:
    """`list`, `freeze`, `show` and the like, over every package that the session sees."""
    _, visible = current_layer()
    with disk_errors(), _staging() as staged:
        installer = Installer(staged, visible, os.environ, {}, prefer_pip=True)
        installer.prepare()
        subcommand, rest = split_subcommand(arguments)
        command = installer.command(subcommand) if subcommand else installer.command("--help")
        return subprocess.call([*command, *rest], env=installer.variables)


def main() -> int:
    arguments = sys.argv[1:]
    try:
        if not changes_packages(arguments):
            return _inspect(arguments)
        run_pip(arguments, lambda line: print(line, flush=True))
    except PackageError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
