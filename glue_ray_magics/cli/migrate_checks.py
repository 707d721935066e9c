"""Reads cells without running them, for what will fail or differ away from Glue for Ray."""

from __future__ import annotations

import ast
import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from IPython.core.inputtransformer2 import TransformerManager

from glue_ray_magics.legacy import names
from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.notebook.cells.cell_reader import Code, MagicCall, read_cell
from glue_ray_magics.notebook.magics import reference
from glue_ray_magics.notebook.magics.setting_magics import refuse_unknown, setting_magics
from glue_ray_magics.settings.settings import Settings

_PYTHON_CELL_MAGIC = re.compile(r"\A(\s*)%%(?:time|timeit|capture|prun|distributed)\b.*")
# A value that comes from a variable is known only when the notebook runs.
_VARIABLE = re.compile(r"\$\{?\w|\{\w[^}:]*\}")

_SPARK = "is for Glue's Spark sessions, and this kernel runs Ray."
_ELSEWHERE = {
    "awsglue": f"awsglue {_SPARK} Read job arguments from os.environ, and data with ray.data.",
    "awsglueml": f"awsglueml {_SPARK}",
    "awsgluedq": f"awsgluedq {_SPARK}",
    "ray.workflow": "Ray removed Ray Workflows. Use tasks, under a scheduler such as Airflow.",
}
_CHANGED = {
    "pyspark": "A session has no Spark of its own. Install pyspark and Java, and start one.",
    "ray.data.range": 'Rows are now dicts: use row["id"] for the number.',
    "ray.data.range_tensor": 'Rows are now dicts: use row["data"] for the array.',
    "ray.data.from_numpy": 'Rows are now dicts: use row["data"] for the array.',
    "ray.data.read_text": 'Rows are now dicts: use row["text"] for the line.',
    "ray.data.read_binary_files": 'Rows are now dicts: use row["bytes"] for the content.',
    **{
        f"ray.data.preprocessors.{name}": f"{name} now gives one column of vectors."
        for name in ("OneHotEncoder", "CountVectorizer", "HashingVectorizer", "FeatureHasher")
    },
}
_PROVIDED = {name for row in names.TABLE if row.ours for name in (row.name, *row.also)}
_REMOVED_METHODS = {
    row.name.rpartition(".")[2]: row
    for row in names.TABLE
    if row.removed and "." in next(row.places())[1]
}


class Finding(NamedTuple):
    """A line of a cell that `glue-ray migrate` reports."""

    line: int
    message: str
    # Otherwise it runs, but may not mean what it did.
    stops: bool = True


class CellChecker:
    """Checks the code cells of one notebook, in order."""

    def __init__(self) -> None:
        self.old_names: list[str] = []
        self.namespace: dict[str, Any] = {}
        # A session has `ray` imported already.
        self._imported = {"ray": "ray"}
        self._told: set[str] = set()
        self._line_magics, self._cell_magics = setting_magics(Settings({}), self)

    def changed(self, names: list[str]) -> None:
        """The settings' magics tell their host of each change, and we have no session to tell."""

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
        return sorted(dict.fromkeys(findings))

    def _refusal(self, call: MagicCall, known: list[str]) -> str | None:
        """Try a setting's magic on settings of our own; other magics are not run."""
        if call.name == "help" or _VARIABLE.search(call.argument):
            return None
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                if call.body is None and call.name in self._line_magics:
                    self._line_magics[call.name](call.argument)
                elif call.body is not None and call.name in self._cell_magics:
                    if not self._uses_variables(call.body):
                        self._cell_magics[call.name](call.argument, call.body)
                elif call.name not in known:
                    refuse_unknown(call.name)
        except GlueRayError as error:
            return " ".join(str(error).split())
        return None

    def _uses_variables(self, body: str) -> bool:
        unquoted = re.sub(r"""(["']).*?\1""", "", body)
        assigned = self.namespace.keys() & set(re.findall(r"\w+", unquoted))
        return bool(assigned or _VARIABLE.search(body))

    def _check_code(self, source: str) -> Iterator[Finding]:
        source = _PYTHON_CELL_MAGIC.sub(r"\1#", source)
        # IPython drops leading blank lines, which would shift the numbers.
        skipped = source[: len(source) - len(source.lstrip())].count("\n")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(TransformerManager().transform_cell(source))
        except (SyntaxError, ValueError) as error:
            line = skipped + (getattr(error, "lineno", None) or 1)
            yield Finding(line, f"This is not valid Python: {getattr(error, 'msg', error)}.")
            return
        nodes = sorted(ast.walk(tree), key=lambda node: getattr(node, "lineno", 0))
        for node in nodes:
            for message, stops in self._check_node(node):
                if stops or message not in self._told:
                    self._told.add(message)
                    yield Finding(skipped + getattr(node, "lineno", 1), message, stops)

    def _check_node(self, node: ast.AST) -> Iterator[tuple[str, bool]]:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                self._imported[alias.asname or top] = alias.name if alias.asname else top
                yield from self._check_name(alias.name, imported=True)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                self._imported[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield from self._check_name(f"{node.module}.{alias.name}", imported=True)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            self.namespace[node.id] = None
        elif isinstance(node, ast.Attribute):
            root, *rest = ast.unparse(node).split(".")
            if root in self._imported:
                yield from self._check_name(".".join([self._imported[root], *rest]), imported=False)
            if node.attr in _REMOVED_METHODS:
                yield _REMOVED_METHODS[node.attr].error_message(), True

    def _check_name(self, name: str, *, imported: bool) -> Iterator[tuple[str, bool]]:
        """An import answers for the modules above it; an attribute's are checked in their turn."""
        depths = range(name.count(".") + 1 if imported else 1)
        for candidate in (name.rsplit(".", depth)[0] for depth in depths):
            if row := names.removed(candidate):
                yield row.error_message(), True
            elif candidate in _ELSEWHERE:
                yield _ELSEWHERE[candidate], True
            elif candidate in _CHANGED:
                yield _CHANGED[candidate], False
            elif candidate in _PROVIDED and candidate not in self.old_names:
                self.old_names.append(candidate)


def _line_of(call: MagicCall, text: str) -> int:
    pattern = re.compile(rf"\W*%%? ?{re.escape(call.name)}\b.*{re.escape(call.argument[:20])}")
    return next((n for n, line in enumerate(text.splitlines(), 1) if pattern.match(line)), 1)
