"""Reads cells without running them, for what will fail or differ away from Glue for Ray."""

from __future__ import annotations

import ast
import contextlib
import io
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from glue_ray_magics.cli.migrate_code import CodeChecker
from glue_ray_magics.cli.migrate_findings import Coverage, Finding, Problem
from glue_ray_magics.cli.migrate_packages import PackageChecker
from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.notebook.cells.cell_reader import Code, MagicCall, read_cell
from glue_ray_magics.notebook.magics import reference
from glue_ray_magics.notebook.magics.setting_magics import refuse_unknown, setting_magics
from glue_ray_magics.settings.settings import Settings

_PYTHON_CELL_MAGIC = re.compile(r"\A(\s*)%%(?:time|timeit|capture|prun|distributed)\b.*")
# A value that comes from a variable is known only when the notebook runs.
_VARIABLE = re.compile(r"\$\{?\w|\{\w[^}:]*\}")


class CellChecker:
    """Checks the code cells of one notebook, in order, or one script."""

    def __init__(self) -> None:
        self.coverage = Coverage()
        self._settings = Settings({})
        self._packages = PackageChecker(self._settings, self.coverage)
        self._code = CodeChecker(self._settings, self._packages, self.coverage)
        self._requirements: list[str] = []  # that the last magic gave
        self._line_magics, self._cell_magics = setting_magics(self._settings, self)

    @property
    def namespace(self) -> dict[str, Any]:
        return dict.fromkeys(self._code.assigned)

    def changed(self, names: list[str]) -> None:
        """The settings' magics tell their host of each change."""
        for name in {"additional_python_modules", "pip_install"}.intersection(names):
            self._requirements += self._settings[name]

    def check_script(self, text: str) -> list[Finding]:
        """As a notebook written for Glue would `%run` it."""
        self._settings.assign("session_type", "glue_ray")
        return sorted(dict.fromkeys(self._check_python(text)))

    def check(self, text: str) -> list[Finding]:
        labels = reference.labels()
        cell_magics = [name for name, label in labels.items() if label.startswith("%%")]
        line_magics = ["delete_session", *(name for name in labels if name not in cell_magics)]
        findings: list[Finding] = []
        for part in read_cell(text, line_magics, cell_magics):
            if isinstance(part, Code):
                findings += self._check_code(part.source)
            elif message := self._refusal(part, line_magics if part.body is None else cell_magics):
                findings.append(Finding(_line_of(part, text), message))
            elif part.name == "distributed":
                findings += self._check_code("\n" * _line_of(part, text) + (part.body or ""))
            else:
                findings += [Finding(_line_of(part, text), *each) for each in self._installs(part)]
        return sorted(dict.fromkeys(findings))

    def _installs(self, call: MagicCall) -> Iterator[Problem]:
        if call.name == "pip":
            return self._packages.judge_command(f"pip {call.argument}")
        given, self._requirements = self._requirements, []
        return self._packages.judge_requirements(given)

    def _refusal(self, call: MagicCall, known: list[str]) -> str | None:
        """Try a setting's magic on settings of our own; other magics are not run."""
        if call.name == "glue_ray":
            self._settings.assign("session_type", "glue_ray")
        if call.name in ("help", "distributed", "pip"):
            return None
        has_variables = _VARIABLE.search(call.argument) or self._uses_variables(call.body or "")
        if has_variables and call.name in known:
            self.coverage.skip(f"{reference.labels().get(call.name, call.name)} with variables")
            return None
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                if call.body is None and call.name in self._line_magics:
                    self._line_magics[call.name](call.argument)
                elif call.body is not None and call.name in self._cell_magics:
                    self._cell_magics[call.name](call.argument, call.body)
                elif call.name not in known:
                    refuse_unknown(call.name)
        except GlueRayError as error:
            return " ".join(str(error).split())
        return None

    def _uses_variables(self, body: str) -> bool:
        unquoted = re.sub(r"""(["']).*?\1""", "", body)
        assigned = self._code.assigned & set(re.findall(r"\w+", unquoted))
        return bool(assigned or _VARIABLE.search(body))

    def _check_code(self, source: str) -> list[Finding]:
        source = _PYTHON_CELL_MAGIC.sub(r"\1#", source)
        # IPython drops leading blank lines, which would shift the numbers.
        skipped = source[: len(source) - len(source.lstrip())].count("\n")
        findings = self._check_python(source, TransformerManager().transform_cell)
        return [finding._replace(line=skipped + finding.line) for finding in findings]

    def _check_python(self, source: str, to_python: Callable[[str], str] = str) -> list[Finding]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(to_python(source))
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            self.coverage.skip("the names in code that is not valid Python")
            reason = str(getattr(error, "msg", error)).rstrip(".")
            line = getattr(error, "lineno", None) or 1
            return [Finding(line, f"This is not valid Python: {reason}.")]
        return self._code.check(tree)


def _line_of(call: MagicCall, text: str) -> int:
    pattern = re.compile(rf"\W*%%? ?{re.escape(call.name)}\b.*{re.escape(call.argument[:20])}")
    return next((n for n, line in enumerate(text.splitlines(), 1) if pattern.match(line)), 1)
