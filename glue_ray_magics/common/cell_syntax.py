"""Questions about a cell's syntax tree that both the session kernel and `migrate` ask."""

from __future__ import annotations

import ast

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def shell_call(statement: ast.AST) -> list[str]:
    """For a magic or a `!` line, the shell's method that IPython has put there, and its texts."""
    call = statement.value if isinstance(statement, (ast.Expr, ast.Assign)) else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
        shell = call.func.value
        if isinstance(shell, ast.Call) and getattr(shell.func, "id", None) == "get_ipython":
            texts = (str(each.value) for each in call.args if isinstance(each, ast.Constant))
            return [call.func.attr, *texts]
    return []


def catches_failed_import(statement: ast.AST) -> bool:
    """Whether it is a `try` that would go on after an import in its body has failed."""
    return isinstance(statement, ast.Try) and any(
        handler.type is None
        or any(getattr(node, "id", None) in _IMPORT_ERRORS for node in ast.walk(handler.type))
        for handler in statement.handlers
    )
