"""The `glue-ray` command."""

from glue_ray_magics.cli.commands import main

__all__ = ["main"]
