"""Which names a cell takes from the namespace that it runs in."""

from __future__ import annotations

import ast
import dis
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType

# Defined on every worker, as are the frameworks' own names, so never sent or brought back.
RESERVED = frozenset({"rank", "world_size", "shard", "display", "get_ipython"})


@dataclass(frozen=True)
class Usage:
    """What some code mentions, the notebook's functions and classes that it uses included."""

    reads: frozenset[str] = frozenset()  # global names
    words: frozenset[str] = frozenset()  # also attributes, imports and one-word strings

    def __or__(self, other: Usage) -> Usage:
        return Usage(self.reads | other.reads, self.words | other.words)


@dataclass(frozen=True)
class CellNames:
    """What a cell's own source does with names."""

    usage: Usage  # its `reads` may be read before the cell has assigned them
    assigns: frozenset[str]


def analyse(source: str, reserved: frozenset[str] = RESERVED) -> CellNames:
    tree = ast.parse(source)
    flow = _Flow()
    flow.block(tree.body, set())
    words = usage_of(compile(tree, "<cell>", "exec", dont_inherit=True)).words
    return CellNames(Usage(frozenset(flow.reads), words), frozenset(flow.assigns - reserved))


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> Usage:
    words = {word for name in code.co_names for word in name.split(".")}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            words |= usage_of(constant).words
        elif isinstance(constant, str) and constant.isidentifier():
            words.add(constant)
    return Usage(frozenset(globals_read(code)), frozenset(words))


def globals_read(code: CodeType) -> set[str]:
    """The global names that compiled code, and the code nested in it, may read."""
    return _names(code, {"LOAD_GLOBAL", "LOAD_NAME", "DELETE_NAME"}, nested=True)


def _names(code: CodeType, operations: set[str], nested: bool) -> set[str]:
    found = {step.argval for step in dis.get_instructions(code) if step.opname in operations}
    for constant in code.co_consts if nested else ():
        if isinstance(constant, CodeType):
            found |= _names(constant, operations, nested)
    return found


class _Flow:
    """Walks statements in order; `bound` holds the names that are certainly assigned by then."""

    def __init__(self) -> None:
        self.reads: set[str] = set()
        self.assigns: set[str] = set()

    def block(self, statements: Iterable[ast.stmt], bound: set[str]) -> set[str]:
        for statement in statements:
            bound = self._statement(statement, bound)
        return bound

    def _statement(self, node: ast.stmt, bound: set[str]) -> set[str]:
        if isinstance(node, ast.If):
            self._expression(node.test, bound)
            return self.block(node.body, bound) & self.block(node.orelse, bound)
        if isinstance(node, (ast.For, ast.While)):
            self._expression(node.iter if isinstance(node, ast.For) else node.test, bound)
            inside = self._target(node.target, bound) if isinstance(node, ast.For) else bound
            self.block(node.body, inside)
            self.block(node.orelse, bound)
            return bound
        if isinstance(node, ast.With):
            for item in node.items:
                self._expression(item.context_expr, bound)
                if item.optional_vars is not None:
                    bound = self._target(item.optional_vars, bound)
            return self.block(node.body, bound)
        if isinstance(node, (ast.Break, ast.Continue)):
            return bound
        stored = self._compiled(node, bound)
        is_certain = isinstance(node, _CERTAIN) or (
            isinstance(node, ast.AnnAssign) and node.value is not None
        )
        return bound | stored if is_certain else bound

    def _expression(self, node: ast.expr, bound: set[str]) -> None:
        self._compiled(ast.Expr(node), bound)

    def _target(self, node: ast.expr, bound: set[str]) -> set[str]:
        return bound | self._compiled(ast.Assign([node], ast.Constant(None)), bound)

    def _compiled(self, node: ast.stmt, bound: set[str]) -> set[str]:
        # The compiler knows the scopes of functions and comprehensions. The loop around the
        # statement admits a `break` inside it.
        plain = isinstance(node, ast.ImportFrom)
        body = node if plain else ast.While(ast.Name("__name__", ast.Load()), [node], [])
        module = ast.fix_missing_locations(ast.Module([body], []))
        code = compile(module, "<cell>", "exec", dont_inherit=True)
        self.reads |= globals_read(code) - bound - {"__name__"}
        stored = _names(code, {"STORE_NAME", "STORE_GLOBAL"}, nested=False)
        self.assigns |= stored
        return stored


_CERTAIN = (ast.Assign, ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
