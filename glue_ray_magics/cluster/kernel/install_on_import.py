"""Installs a package that Glue provided, when a cell imports it and the session lacks it.

It goes by the cell's text, not by an import hook. So a library's optional import or probe never
installs anything, and an import in a function is seen before that function runs on a worker.
"""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from importlib import metadata
from typing import TYPE_CHECKING

from glue_ray_magics.cluster.kernel import pip_magic
from glue_ray_magics.cluster.kernel.cell_imports import imports_in
from glue_ray_magics.common.cell_syntax import shell_call
from glue_ray_magics.common.glue_packages import GLUE_PACKAGES
from glue_ray_magics.link.errors import PackageError

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

_FUNCTION = "_glue_ray_provide"
_LONG_CELL = 20_000  # characters


class _ImportedTooEarly(Exception):
    """An install would replace the package that it is bound to, which cells already use."""


def register(shell: InteractiveShell) -> None:
    provider = _Provider(shell)

    def before_cell(info: ExecutionInfo) -> None:
        # Given any transformer, IPython walks a cell's whole tree, which is slow for long literals.
        text = info.raw_cell or ""
        shell.ast_transformers = [each for each in shell.ast_transformers if each is not provider]
        if len(text) < _LONG_CELL or any(_lacks(name) and name in text for name in GLUE_PACKAGES):
            shell.ast_transformers.append(provider)

    shell.events.register("pre_run_cell", before_cell)


class _Provider(ast.NodeTransformer):
    """Adds the install to a cell as a statement, so it fails and is interrupted as the cell is."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        wanted: dict[int, dict[str, bool]] = {}
        # As early as can be, because what the cell has imported can no longer change its version.
        # But a magic above the import may install the package, or name the index.
        position = 0
        for index, statement in enumerate(cell.body):
            for module, optional in imports_in(statement, self._shell.transform_cell):
                if module in GLUE_PACKAGES and _lacks(module):
                    modules = wanted.setdefault(position, {})
                    modules[module] = optional and modules.get(module, True)
            if shell_call(statement) or getattr(statement, "module", None) == "__future__":
                position = index + 1
        for position, modules in reversed(wanted.items()):
            self._shell.push({_FUNCTION: _provide}, interactive=False)
            (call,) = ast.parse(f"{_FUNCTION}({modules!r})").body
            for node in ast.walk(call):
                ast.copy_location(node, cell.body[position])
            cell.body.insert(position, call)
        return cell


def _lacks(module: str) -> bool:
    return module not in sys.modules and importlib.util.find_spec(module) is None


def _provide(modules: dict[str, bool]) -> None:
    """`modules` says of each whether the cell can do without it."""
    importlib.invalidate_caches()
    for module in GLUE_PACKAGES:
        if module in modules and _lacks(module):
            _notice(
                f"Installing {module} on this session: the notebook imports it, and Glue provided "
                "it. To prevent that, start the session with %glue_packages off."
            )
            try:
                _install(module)
            except PackageError as error:
                if not modules[module]:
                    raise
                _notice(f"The cell goes on without {module}. {error}")


def _install(module: str) -> None:
    package = GLUE_PACKAGES[module]
    try:
        _install_beside_imports(package.requirement, package.bound_to)
    except _ImportedTooEarly as conflict:
        advice = (
            f"Modin does not work with {conflict}, which this session has already imported. Put "
            f"`%additional_python_modules {package.requirement}` in the first cell, run "
            "%stop_session, and run the notebook again."
        )
        if package.reduced is None:
            raise PackageError(advice) from None
        requirement, variables = package.reduced
        _install_beside_imports(requirement, None)
        variables = {name: os.environ.setdefault(name, value) for name, value in variables.items()}
        pip_magic.give_to_new_tasks(variables)
        _notice(f"{module} will give plain pandas DataFrames, where Glue gave Modin's. {advice}")


def _install_beside_imports(requirement: str, bound_to: str | None) -> None:
    """What cells have imported keeps its version, or they and the workers would differ."""

    def keep(replaced: set[str]) -> list[str]:
        in_use = pip_magic.imported(replaced)
        if bound_to and bound_to in in_use:
            raise _ImportedTooEarly(f"{bound_to} {metadata.version(bound_to)}")
        return in_use

    def say(line: str) -> None:
        if not line.startswith("Installing "):  # the installer's progress
            _notice(line)

    pip_magic.change_packages(["install", requirement], say, keep)


def _notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
