"""Writes docs/old-ray-names.md from the table: `python -m glue_ray_magics.legacy.reference`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from glue_ray_magics.legacy.names import SECTIONS, TABLE, TODAYS_MEANING, OldName

PAGE = Path(__file__).parents[2] / "docs" / "old-ray-names.md"

_INTRODUCTION = """\
# Old Ray names

<!-- Written by `python -m glue_ray_magics.legacy.reference`; edit legacy/names.py. -->

Look up a name of Ray 2.0 to 2.4 here to find what replaces it. Until you change it, it still works:

```python
from ray.air import session  # session.report is today's ray.train.report
```

A session provides these names on today's Ray, on the driver and on every worker. One line says so
when the first is used, and `%legacy_ray off` turns them off. On a Ray that still has them, nothing
is changed. [Moving from Glue](moving-from-glue.md) gives the steps.

A run is *old-style* when its trainer or `Tuner` is given a `ray.air` config or a removed argument.
An old-style trainer runs on Ray Train V1, and any other on V2."""


def page() -> str:
    blocks = [_INTRODUCTION]
    for title, rows in SECTIONS.items():
        provided = [(_label(row), row.today, row.difference) for row in rows if not row.removed]
        blocks += [f"## {title}", _table(("Old", "Today", "Difference"), provided)]
    blocks += [
        "## Calls that keep today's meaning",
        "Nothing in these calls shows which Ray they were written for.",
        _table(("Call", "Then", "Today"), TODAYS_MEANING),
        "## Not provided",
        "Using one of these raises an error that names its replacement.",
        _table(("Old", "Today"), [(_label(row), row.today) for row in TABLE if row.removed]),
    ]
    return "\n\n".join(blocks) + "\n"


def _label(row: OldName) -> str:
    if not (row.ours or row.removed):
        return row.name
    return ", ".join(f"`{name}`" for name in (row.name, *row.also))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
