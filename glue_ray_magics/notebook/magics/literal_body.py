"""Reads the body of %%configure and its kin: JSON or a Python literal, parsed and never run."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from glue_ray_magics.common.redact import redact_value
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.settings.typed_text import straighten

_JSON_WORDS = {"true": True, "false": False, "null": None}
_STRING_OR_SLASH_COMMENT = re.compile(
    r'''(?P<kept>"""[\s\S]*?"""|\'\'\'[\s\S]*?\'\'\'|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*)'''
    r"|//.*"
)
# It comes along when a body is pasted from a README or a chat.
_CODE_FENCE = re.compile(r"^[ \t]*```\w*[ \t\r]*$", re.MULTILINE)
_FIRST_CODE = re.compile(r"^([ \t]*)[^\s#]", re.MULTILINE)


class _Unreadable(Exception):
    """Says where a body goes wrong, without quoting it."""

    def __init__(self, reason: str, line: int, column: int) -> None:
        self.reason, self.line, self.column = reason, line, column


def read_literal(magic: str, body: str, namespace: Mapping[str, Any]) -> object:
    """The body's value, or None if it has only comments. Errors never quote it: it holds keys."""
    body = _CODE_FENCE.sub("", body) if _CODE_FENCE.match(body.lstrip()) else body
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(body)
    try:
        try:
            return _read_python(body, namespace)
        except _Unreadable:
            # Only now, since curly quotes inside a well-formed string are the user's own.
            return _read_python(straighten(body), namespace)
    except _Unreadable as error:
        raise SettingError(
            f"{magic} cannot read line {error.line}, column {error.column} of its body: "
            f"{error.reason}. It takes JSON or a Python literal."
        ) from None


def _read_python(body: str, namespace: Mapping[str, Any]) -> object:
    body = _STRING_OR_SLASH_COMMENT.sub(lambda match: match["kept"] or "", body)
    first = _FIRST_CODE.search(body)
    if first is None:
        return None
    first_line = body.count("\n", 0, first.start()) + 1
    try:
        return _value(_parse(body[: first.start()] + body[first.end(1) :].rstrip()), namespace)
    except _Unreadable as error:
        error.column += len(first[1]) if error.line == first_line else 0
        raise


def _parse(source: str) -> ast.expr:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source, mode="eval").body
    except SyntaxError as error:
        raise _Unreadable(error.msg.rstrip(".?"), error.lineno or 1, error.offset or 1) from None
    except (ValueError, RecursionError, MemoryError):
        raise _Unreadable("it is not plain text, or is nested too deeply", 1, 1) from None


def _value(node: ast.expr, namespace: Mapping[str, Any], under_key: str = "") -> Any:
    def unreadable(reason: str) -> _Unreadable:
        return _Unreadable(reason, node.lineno, node.col_offset + 1)

    if isinstance(node, ast.Dict):
        keys = [None if key is None else _value(key, namespace) for key in node.keys]
        if not all(isinstance(key, (str, int, float)) for key in keys):
            raise unreadable("a key of this object is not text")
        return {
            key: _value(node.values[index], namespace, str(key)) for index, key in enumerate(keys)
        }
    if isinstance(node, ast.Set) and len(node.elts) == 1:  # `{n}`, as in our line magics
        return _value(node.elts[0], namespace)
    if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
        return [_value(item, namespace) for item in node.elts]
    if isinstance(node, ast.Name):
        if node.id in _JSON_WORDS:
            return _JSON_WORDS[node.id]
        if node.id in namespace:
            return namespace[node.id]
        name = redact_value(under_key, node.id)  # it may be a secret that lacks its quotes
        raise unreadable(f"{name} is no variable of the notebook kernel (text needs quotes)")
    if isinstance(node, ast.JoinedStr):
        return "".join(str(_value(piece, namespace)) for piece in node.values)
    if isinstance(node, ast.FormattedValue) and node.conversion == -1 and not node.format_spec:
        return _value(node.value, namespace)
    with contextlib.suppress(ValueError, TypeError):
        value = ast.literal_eval(node)
        if value is None or isinstance(value, (str, int, float)):
            return value
    raise unreadable("this is neither a value nor a variable's name, and code is never run here")
