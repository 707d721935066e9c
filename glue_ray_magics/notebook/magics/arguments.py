"""Turns the text after one of our magics into values: comments go, variables are filled in."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.settings.typed_text import drop_comment, find_placeholder, straighten

_FIELD = re.compile(r"(?P<doubled>\{\{|\}\}|\$\$)|\$?\{(?P<braced>[^{}]*)\}|\$(?P<bare>[^\W\d]\w*)")
_WORD_PIECE = re.compile(
    r"""(?P<space>,?(?:\s+|$))|(?<!\w)(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)')"""
    r"""|\\(?P<escaped>[ "'#])|(?P<unclosed>(?<!\S)["'])"""
    rf"|(?P<field>{_FIELD.pattern})|.",
    re.DOTALL,
)


def expand(argument: str, namespace: Mapping[str, Any]) -> str:
    """The argument without its comment, and with `{n}`, `$n` and `${NAME}` filled in."""
    return fill(_tidy(argument), namespace)


def split_arguments(argument: str, namespace: Mapping[str, Any]) -> list[str]:
    """The argument's words, quoted as in a shell. A variable's value stays one word."""
    text = _tidy(argument)
    words: list[str] = []
    pieces: list[str] = []
    for match in _WORD_PIECE.finditer(text):
        quoted = match["double"] if match["double"] is not None else match["single"]
        if match["unclosed"]:
            raise SettingError(f"A quote in {redact(text)!r} is never closed.")
        if match["space"] is not None:
            words += ["".join(pieces)] if pieces else []
            pieces = []
        elif quoted is not None:
            pieces.append(fill(quoted, namespace))
        else:
            pieces.append(match["escaped"] or fill(match[0], namespace))
    return words


def fill(text: str, namespace: Mapping[str, Any], *, expressions: bool = True) -> str:
    """Fill in names, from the namespace and then the environment, and expressions in braces."""

    def replace(match: re.Match[str]) -> str:
        if match["doubled"]:
            return match[0][0]
        field = (match["bare"] or match["braced"]).strip()
        if field.isidentifier() and field in namespace:
            return _as_text(namespace[field])
        if field.isidentifier() and field in os.environ:
            return os.environ[field]
        # A "$" in a password looks like a variable, whose name is then part of the password.
        if match[0] not in redact(text):
            raise SettingError(
                f"The credentials in {redact(text)!r} name a variable that does not exist. "
                "For a plain $, { or }, write it twice."
            )
        if field.isidentifier() or not expressions:
            raise SettingError(
                f"{match[0]} names no variable of the notebook kernel or its environment. "
                "Write the value itself, or set the variable in a %%local cell."
            )
        try:
            return _as_text(eval(field, dict(namespace)))  # as IPython does for its own magics
        except Exception as error:
            raise SettingError(
                f"{match[0]} cannot be filled in by the notebook kernel "
                f"({type(error).__name__}: {redact(str(error))}). For a plain brace, write two."
            ) from None

    return _FIELD.sub(replace, text)


def _tidy(argument: str) -> str:
    text = drop_comment(straighten(argument))
    if placeholder := find_placeholder(redact(text)):
        raise SettingError(f"{placeholder} is a placeholder: put the real value there.")
    return text


def _as_text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
