"""Makes a cell into a statement. Glue runs plain Python, plus %matplot and %plotly."""

from __future__ import annotations

import re
from collections.abc import Callable

from glue_ray_magics.link.errors import NotSupportedError
from glue_ray_magics.session.python_lines import statements

MAX_CHARACTERS = 68_000

_ESCAPE = re.compile(
    r"(?P<indent>\s*)(?P<target>[\w.,()\[\] ]+=\s*)?"
    r"(?:!(?P<command>.*)|(?P<magic>%%?\w+)(?P<rest>.*))"
)
_SET_VARIABLE = re.compile(r"\s+(?P<name>[^\s=]+)(?:\s*=|\s)\s*(?P<value>.*)")
ELSEWHERE = "It works with %cluster local or %cluster URL."
_ADVICE = {
    "%stacks": ELSEWHERE,
    "%pip": "Name packages in %additional_python_modules before the session starts.",
    "%%distributed": f"Use Ray Train's TensorflowTrainer there. {ELSEWHERE}",
}


def to_statement(cell: str, notice: Callable[[str], None]) -> str:
    """The cell with `!` and %env written as Python, on the same lines. Refuses other magics."""
    code = _translate(cell, notice) if "%" in cell or "!" in cell else cell
    if len(code) > MAX_CHARACTERS:
        raise NotSupportedError(
            f"This cell has {len(code):,} characters, and Glue takes at most {MAX_CHARACTERS:,}. "
            "Split it, or move data and long code to S3."
        )
    return code


def _translate(cell: str, notice: Callable[[str], None]) -> str:
    lines = cell.replace("\r\n", "\n").split("\n")
    for start, end, *_ in list(statements(lines)):
        escape = _ESCAPE.fullmatch(" ".join(line.removesuffix("\\") for line in lines[start:end]))
        if escape:
            python = escape["indent"] + _as_python(escape, notice)
            lines[start:end] = [python] + [""] * (end - start - 1)
    return "\n".join(lines)


def _as_python(escape: re.Match[str], notice: Callable[[str], None]) -> str:
    magic, target = escape["magic"], escape["target"]
    if magic is None:
        output = f"__import__('subprocess').getoutput({_filled(escape['command'].strip())})"
        return f"{target}{output}.splitlines()" if target else f"print({output})"
    if magic in ("%matplot", "%plotly") and not target:
        return magic + escape["rest"]
    if magic in ("%env", "%set_env") and not target:
        if setting := _SET_VARIABLE.fullmatch(escape["rest"].rstrip()):
            return f"__import__('os').environ[{setting['name']!r}] = {_filled(setting['value'])}"
        name = escape["rest"].strip()
        if name:
            return f"__import__('os').environ[{name!r}]"
    if magic == "%matplotlib" and not target:
        notice("%matplotlib is skipped on Glue. End a cell with `%matplot plt` to show its figure.")
        return "pass"
    advice = _ADVICE.get(magic, f"{ELSEWHERE} Under %%local it runs in the notebook kernel.")
    raise NotSupportedError(f"{magic} is not available on Glue. {advice}")


def _filled(text: str) -> str:
    """An expression for the text, with the session's variables for `{name}` and `$name`."""
    if not re.search(r"\{\w+\}|\$\w", text):
        return repr(text)
    value = "lambda m, names={**globals(), **locals()}: str(names.get(m[1] or m[2], m[0]))"
    return rf"__import__('re').sub(r'\{{(\w+)\}}|\$(\w+)', {value}, {text!r})"
