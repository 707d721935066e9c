"""How large custom arguments may be. They become variables, which the system limits."""

from __future__ import annotations

import json

from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.settings.settings import Settings

# Linux starts no program with a variable or an argument of over 128 KiB.
MAX_ARGUMENT_BYTES = 130_000
# macOS allows 1 MiB for them all, those that the user has already included.
MAX_LOCAL_BYTES = 900_000
# Ray puts a runtime environment, with all its variables, in one argument of a worker's command.
MAX_CLUSTER_BYTES = 120_000

_INSTEAD = "Put the data in a file and %upload it, or in a variable and %push it."


def refuse_large_arguments(settings: Settings) -> None:
    """Raises SettingError. Glue's own, lower limits are checked with its request."""
    arguments = settings.arguments
    if not arguments or settings["cluster"] == "glue":
        return
    sizes = {name: len(text.encode()) for name, text in arguments.items()}
    largest = max(sizes, key=sizes.__getitem__)
    if sizes[largest] > MAX_ARGUMENT_BYTES:
        raise SettingError(
            f"%%configure takes up to {MAX_ARGUMENT_BYTES:,} bytes for an argument, "
            f"and {largest} has {sizes[largest]:,}. {_INSTEAD}"
        )
    if settings["cluster"] == "local":
        where, limit = "on this machine", MAX_LOCAL_BYTES
        total = sum(len(name) + size for name, size in sizes.items())
    else:
        where, limit = "as JSON on a cluster", MAX_CLUSTER_BYTES
        total = len(json.dumps(arguments))
    if total > limit:
        raise SettingError(
            f"%%configure's arguments may have {limit:,} bytes in all {where}, and these have "
            f"{total:,}. The largest is {largest}. {_INSTEAD}"
        )
