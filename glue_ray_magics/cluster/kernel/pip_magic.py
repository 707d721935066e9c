"""`%pip` on the session kernel."""

from __future__ import annotations

import importlib
import os
import re
import shlex
import site
import sys
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

from glue_ray_magics.link.errors import PackageError

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from glue_ray_magics.cluster.environment.installer import Keep
    from glue_ray_magics.cluster.environment.pip_command import Change

_REDIRECTION = re.compile(r"\||[12&]?>(?!=)")

_after_install: Callable[[Change], None] | None = None


def register(
    shell: InteractiveShell, after_install: Callable[[Change], None] | None = None
) -> None:
    """When an install has added packages, `after_install` is told how to repeat it.

    Its `requirements` are exact versions, and then index options, each of which is one word.
    """
    global _after_install
    _after_install = after_install

    def pip(line: str) -> None:
        """Install packages for this session and its workers: %pip install PACKAGE...

        Your own environment stays as it is, and the packages go when the session ends.
        """
        from glue_ray_magics.cluster.environment.pip_command import changes_packages

        arguments = _split(line)
        if changes_packages(arguments):
            change_packages(_without_redirection(arguments), print)
        else:
            _run_in_shell(shell, line)

    shell.register_magic_function(pip, "line", "pip")


def change_packages(
    arguments: list[str], say: Callable[[str], None], keep: Keep | None = None
) -> None:
    """Run pip's `install` or `uninstall` for this kernel, its workers and the other nodes."""
    from glue_ray_magics.cluster.environment.pip_command import run_pip

    change = run_pip(arguments, say, keep)
    _take_effect(change)
    if _after_install and change.requirements:
        _after_install(change)


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(re.sub(r"(^|\s)#.*", "", line))
    except ValueError as error:
        raise PackageError(f"%pip cannot read its arguments: {error}.") from None
    return [os.path.expandvars(word) for word in words]


def _without_redirection(arguments: list[str]) -> list[str]:
    """People quieten pip with `> /dev/null` or `| tail -1`, and no shell runs here."""
    if {"&&", "||", ";"}.intersection(arguments):
        raise PackageError("%pip runs one command. Put each on a line of its own.")
    for position, word in enumerate(arguments):
        if _REDIRECTION.match(word):
            return [*arguments[:position], "--quiet"]
    return arguments


def _run_in_shell(shell: InteractiveShell, line: str) -> None:
    shell.system(f"{shlex.quote(os.path.join(sys.prefix, 'bin', 'pip'))} {line}")
    if status := shell.user_ns.get("_exit_code"):
        raise PackageError(f"pip ended with status {status}; its output is above.")


def _take_effect(change: Change) -> None:
    importlib.invalidate_caches()
    for file in change.path_files:
        site.addpackage(str(file.parent), file.name, None)
    if stale := imported(change.replaced):
        print(
            f"Already imported, so cells keep the earlier version: {', '.join(stale)}. To use the "
            "new one, name it in %additional_python_modules and run %stop_session."
        )
    if change.replaced or change.path_files:
        # An idle worker finds a new package by itself, but keeps what it has imported and has
        # read its .pth files. Ray never gives it a task with another runtime environment.
        give_to_new_tasks({"GLUE_RAY_PACKAGES_VERSION": uuid.uuid4().hex})


def give_to_new_tasks(variables: dict[str, str]) -> None:
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        from glue_ray_magics.cluster.kernel.ray_connection import extend_runtime_env

        extend_runtime_env({"env_vars": variables})


def imported(packages: set[str]) -> list[str]:
    """Those of the packages whose modules this process holds."""
    from importlib import metadata

    def modules(package: str) -> set[str]:
        try:
            files = metadata.files(package) or []
        except metadata.PackageNotFoundError:
            return {package.replace("-", "_")}
        sources = (file for file in files if file.suffix == ".py")
        return {".".join(f.with_suffix("").parts).removesuffix(".__init__") for f in sources}

    return sorted(package for package in packages if modules(package) & sys.modules.keys())
