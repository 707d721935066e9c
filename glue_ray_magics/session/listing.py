"""Sessions as rows of text, for `%list_sessions` and `glue-ray sessions`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from glue_ray_magics.common.redact import redact_tags
from glue_ray_magics.session.backend import SessionSummary

HEADINGS = ("Session", "State", "Created", "Tags")


def listing_rows(sessions: Sequence[SessionSummary]) -> list[tuple[str, str, str, str]]:
    """Running sessions first, and the newest first among them."""
    ordered = sorted(sessions, key=lambda each: (each.ended, -each.created))
    return [
        (
            each.session_id,
            each.state,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.created)),
            format_tags(each.tags),
        )
        for each in ordered
    ]


def format_tags(tags: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in redact_tags(tags).items())


def text_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ("  ".join(text.ljust(width) for text, width in zip(row, widths)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
