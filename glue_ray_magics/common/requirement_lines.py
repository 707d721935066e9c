"""Reads a requirements file, for `%pip install -r` and for `migrate`."""

from __future__ import annotations

import json
import re
from pathlib import Path


def requirement_lines(file: str) -> list[str]:
    """Its lines, without comments and blank ones. Raises OSError."""
    data = Path(file).expanduser().read_bytes()
    # PowerShell writes UTF-16. In a file of an old code page, only comments are not ASCII.
    text = data.decode(json.detect_encoding(data), "replace")
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines())
    return list(filter(None, lines))
