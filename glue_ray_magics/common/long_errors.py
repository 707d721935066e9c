"""The limit on an error's text, which Jupyter's protocol sends four times over."""

from __future__ import annotations

MOST_CHARACTERS = 100_000


def clipped(text: str) -> str:
    """Its beginning and its end, if it is too long."""
    if len(text) <= MOST_CHARACTERS:
        return text
    gap = (
        f"\n[The middle of {len(text):,} characters is left out: an error shows at most "
        f"{MOST_CHARACTERS:,}.]\n"
    )
    half = (MOST_CHARACTERS - len(gap)) // 2
    return f"{text[:half]}{gap}{text[-half:]}"
