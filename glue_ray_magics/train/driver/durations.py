"""Lengths of time that users set through environment variables."""

from __future__ import annotations

import os

from glue_ray_magics.link.errors import SettingError


def seconds_from(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise SettingError(f"{variable} must be a number of seconds above 0, not {text!r}.")
    return seconds
