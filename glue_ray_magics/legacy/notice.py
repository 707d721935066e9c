"""The one line per session that says old names are in use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class _State:
    """This process's first old name, and who is yet to be told of it."""

    first_name: str | None = None
    callback: Callable[[str], None] | None = None


_state = _State()


def announce_with(callback: Callable[[str], None]) -> None:
    """Have `callback` called once, with a line of text, when an old name is first used."""
    _state.callback = callback
    _announce()


def note_use(old_name: str) -> None:
    if _state.first_name is None:
        _state.first_name = old_name
        _announce()


def in_use() -> bool:
    return _state.first_name is not None


def _announce() -> None:
    if _state.first_name is None or _state.callback is None:
        return
    callback, _state.callback = _state.callback, None
    callback(
        f"Old Ray names are in use (first: {_state.first_name}); glue-ray-magics provides them. "
        "Its docs/old-ray-names.md gives today's replacements."
    )
