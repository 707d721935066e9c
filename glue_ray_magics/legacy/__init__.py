"""The names of Ray AIR 2.0 to 2.4, on today's Ray.

`names` lists what is offered and `patches` where it joins Ray. Nothing else is loaded until
Ray's own libraries are, and on a Ray that still has the old names nothing is changed.
"""

from __future__ import annotations

from glue_ray_magics.legacy.hooks import install
from glue_ray_magics.legacy.notice import announce_with

__all__ = ["announce_with", "install"]
