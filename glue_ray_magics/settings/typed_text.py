"""Tidies text as people type and paste it: odd spaces, quotes, comments and lists."""

from __future__ import annotations

import re

_PLAIN = str.maketrans(
    {
        **dict.fromkeys("\u201c\u201d\u201e\u201f", '"'),
        **dict.fromkeys("\u2018\u2019\u201a\u201b", "'"),
        **dict.fromkeys("\u00a0\u2007\u2009\u202f\u3000", " "),
        **dict.fromkeys("\u200b\u2060\ufeff"),
    }
)
# A quote opens only at the start of a word, so that an apostrophe in a path is just a letter.
_QUOTED_OR_COMMENT = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*')|(?P<comment>(?<!\S)#)""")
_LIST_TOKEN = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_VERSION_CLAUSE = re.compile(r"\s*(?:[<>]|[=!~]=)")
_PLACEHOLDER = re.compile(r"<[^\W\d][^<>,=]*>")


def straighten(text: str) -> str:
    """Undo what word processors and web pages do to quotes and spaces."""
    return text.translate(_PLAIN)


def drop_comment(text: str) -> str:
    for match in _QUOTED_OR_COMMENT.finditer(text):
        if match["comment"]:
            return text[: match.start()].strip()
    return text.strip()


def unquote(text: str) -> str:
    text = text.strip()
    if len(text) >= 2 and text[0] in "\"'" and text.find(text[0], 1) == len(text) - 1:
        return text[1:-1].strip()
    return text


def find_placeholder(text: str) -> str | None:
    """The first `<fill-me-in>` in the text."""
    match = _PLACEHOLDER.search(text)
    return match[0] if match else None


def split_list(text: str) -> list[str]:
    """The items of a comma list. Commas in `ray[data,train]` and `pandas>=1,<3` divide nothing."""
    text = unquote(text)
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    items: list[str] = []
    for piece in _split_at_commas(text):
        if unquote(piece) != piece.strip():
            items += split_list(piece)
        elif items and _VERSION_CLAUSE.match(piece):
            items[-1] += "," + piece.strip()
        elif piece.strip():
            items.append(piece.strip())
    return items


def _split_at_commas(text: str) -> list[str]:
    pieces, depth = [""], 0
    for token in _LIST_TOKEN.findall(text):
        if token in (",", "\n") and depth <= 0:
            pieces.append("")
        else:
            depth += (token in ("[", "(")) - (token in ("]", ")"))
            pieces[-1] += token
    return pieces
