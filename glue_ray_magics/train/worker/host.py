"""What a worker offers to the frameworks that run on it."""

from __future__ import annotations

from dataclasses import dataclass

from glue_ray_magics.train.core.links import Links
from glue_ray_magics.train.core.places import Place
from glue_ray_magics.train.core.rank import Rank
from glue_ray_magics.train.worker.files import SessionFiles
from glue_ray_magics.train.worker.workspace import Workspace


@dataclass(frozen=True)
class Host:
    """Made by the worker as it joins the group, and given to `Framework.join`."""

    rank: Rank
    links: Links
    place: Place
    workspace: Workspace
    files: SessionFiles
