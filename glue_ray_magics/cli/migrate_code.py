"""Walks Python code without running it, and has each name and requirement in it judged."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from glue_ray_magics.cli.migrate_findings import Coverage, Finding, Problem
from glue_ray_magics.cli.migrate_names import judge_name, removed_method
from glue_ray_magics.cli.migrate_packages import PackageChecker
from glue_ray_magics.common.cell_syntax import catches_failed_import, shell_call
from glue_ray_magics.settings.settings import Settings

_LINE_MAGICS_THAT_RUN_CODE = ("run", "time", "timeit", "prun", "load")


class CodeChecker(ast.NodeVisitor):
    """Follows what the names of one notebook or script stand for, from cell to cell."""

    def __init__(self, settings: Settings, packages: PackageChecker, coverage: Coverage) -> None:
        self.assigned: set[str] = set()
        self._settings = settings
        self._packages = packages
        self._coverage = coverage
        # A session has `ray` imported already.
        self._imported = {"ray": "ray"}
        self._told: set[str] = set()
        self._findings: list[Finding] = []
        self._optional = False

    def check(self, tree: ast.Module) -> list[Finding]:
        self._findings, self._optional = [], False
        try:
            self.visit(tree)
        except RecursionError:
            self._coverage.skip("the code from a very long expression on")
        return self._findings

    def _report(self, node: ast.stmt | ast.expr, problems: Iterable[Problem | None]) -> None:
        for message, stops in filter(None, problems):
            if stops or message not in self._told:
                self._told.add(message)
                self._findings.append(Finding(node.lineno, message, stops))

    def _judge(self, name: str) -> Problem | None:
        return judge_name(name, self._coverage, runs_here=self._settings["cluster"] == "local")

    def _import(self, node: ast.stmt, name: str, bound: str, meaning: str) -> None:
        problem = self._judge(name)
        if problem and problem.stops:
            self._imported.pop(bound, None)  # or each use of it would be reported as well
        else:
            self._imported[bound] = meaning
            problem = self._packages.judge_import(name.partition(".")[0]) or problem
        if problem and self._optional:
            problem = problem._replace(stops=False)
        self._report(node, [problem])

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._import(node, alias.name, alias.asname or top, alias.name if alias.asname else top)
        self._imported.setdefault("ray", "ray")

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            if node.level:
                self._coverage.skip(f"the names from {module}")
            elif alias.name == "*":
                self._import(node, module, "*", module)
                self._coverage.skip(f"the names from {module}")
            else:
                name = f"{module}.{alias.name}"
                self._import(node, name, alias.asname or alias.name, name)

    def visit_Try(self, node: ast.Try) -> None:
        before = self._optional
        self._optional = before or catches_failed_import(node)
        for statement in node.body:
            self.visit(statement)
        self._optional = before
        for other in (*node.handlers, *node.orelse, *node.finalbody):
            self.visit(other)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        # Assigning to an attribute needs only its owner.
        path = [node.attr] if isinstance(node.ctx, ast.Load) else []
        root = node.value
        while isinstance(root, ast.Attribute):
            path.insert(0, root.attr)
            root = root.value
        if isinstance(root, ast.Name) and root.id in self._imported:
            self._report(node, [self._judge(".".join([self._imported[root.id], *path]))])
        else:
            self._report(node, map(removed_method, path))
            self.visit(root)

    def visit_Name(self, node: ast.Name) -> None:
        if isinstance(node.ctx, ast.Store):
            self.assigned.add(node.id)
            self._imported.pop(node.id, None)

    def visit_Expr(self, node: ast.Expr) -> None:
        self._check_magic(node)
        self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self._check_magic(node)
        for child in (node.value, *node.targets):
            self.visit(child)

    def visit_Dict(self, node: ast.Dict) -> None:
        for key, value in zip(node.keys, node.values):
            if isinstance(key, ast.Constant) and key.value == "pip":
                self._check_runtime_env_packages(value)
        self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> None:
        if node.arg == "pip":
            self._check_runtime_env_packages(node.value)
        self.generic_visit(node)

    def _visit_scope(self, node: ast.AST) -> None:
        """In it, a parameter or a variable named `train` or `session` is not Ray's module."""
        if name := getattr(node, "name", None):
            self._imported.pop(name, None)
        outer = dict(self._imported)
        for part in (getattr(node, "args", None), *getattr(node, "generators", ())):
            for inner in ast.walk(getattr(part, "target", part)) if part else ():
                if isinstance(inner, ast.arg):
                    self._imported.pop(inner.arg, None)
                elif isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                    self._imported.pop(inner.id, None)
        self.generic_visit(node)
        self._imported = outer

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = visit_ClassDef = _visit_scope
    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_scope

    def _check_runtime_env_packages(self, value: ast.expr) -> None:
        texts = [each.value for each in ast.walk(value) if isinstance(each, ast.Constant)]
        if isinstance(value, ast.Constant):
            self._report(value, self._packages.judge_file(str(value.value)))
        else:
            self._report(value, self._packages.judge_requirements(map(str, texts)))

    def _check_magic(self, node: ast.stmt) -> None:
        method, *texts = shell_call(node) or [""]
        if not texts:
            return
        name, command = texts[0], ""
        if method == "run_cell_magic":
            self._coverage.skip(f"the body of %%{name}")
            command = texts[-1] if name in ("bash", "sh") else ""
        elif method == "run_line_magic" and name in _LINE_MAGICS_THAT_RUN_CODE:
            self._coverage.skip(f"the code of %{name}")
        else:
            command = " ".join(texts)
        self._report(node, self._packages.judge_command(command))
