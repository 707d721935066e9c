"""Which display a message belongs to, for those that keep only a display's last state."""

from __future__ import annotations

from glue_ray_magics.link.messages import Message


def display_id_of(message: Message) -> str:
    """Empty for a display that cannot be updated."""
    if b'"display_id"' not in bytes(message.packed_content):  # spares parsing a large image
        return ""
    return str((message.content().get("transient") or {}).get("display_id", ""))
