"""Shows a cell of a session again, under another cell of this notebook."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable
from typing import Any

from glue_ray_magics.link.history_calls import CellSummary
from glue_ray_magics.link.messages import Message
from glue_ray_magics.notebook.replay import Replay
from glue_ray_magics.session.history import Page, ending, heading, remark

Emit = Callable[[str, dict[str, Any]], None]  # takes a message's type and content


def show_output(emit: Emit, pages: Iterable[Page]) -> CellSummary:
    """Returns the cell's last state."""
    # Displays get ids of their own, or an old state would be drawn over the live one too.
    prefix = uuid.uuid4().hex
    placed: set[str] = set()

    def publish(message: Message) -> None:
        kind, content = message.type, message.content()
        if display_id := (content.get("transient") or {}).get("display_id"):
            content["transient"]["display_id"] = f"{prefix}-{display_id}"
            if display_id not in placed:
                placed.add(display_id)
                kind = "display_data"
        emit(kind, content)

    replay = Replay(publish)
    for index, page in enumerate(pages):
        if not index:
            replay.add(remark(heading(page.cell), page.cell))
        for message in page.messages:
            replay.add(message)
        replay.finish()
    publish(remark(ending(page.cell), page.cell))
    return page.cell
