"""Keeps one group of workers from cell to cell, for as long as it suits them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Callable

import ray

from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.driver import placement
from glue_ray_magics.train.driver.group import Group
from glue_ray_magics.train.driver.placement import Shape
from glue_ray_magics.train.driver.screen import Screen
from glue_ray_magics.train.errors import WorkerDiedError


class WarmGroup:
    """A runner has one. `retire` is the runner's way to end the group, and say what that loses."""

    def __init__(
        self, frameworks: Sequence[Framework], quiet: bool, retire: Callable[[str], None]
    ) -> None:
        self._frameworks = frameworks
        self._quiet = quiet
        self._retire = retire
        self.group: Group | None = None

    @contextlib.contextmanager
    def in_use(self, shape: Shape) -> Iterator[None]:
        """Around a cell. It first retires a group that has died, or is not of this shape."""
        if self.group is not None:
            death = self.group.find_death()
            if death is not None:
                self._retire(f"{death} Restarting the workers.")
            elif shape != self.group.shape and not _would_match(shape, self.group):
                self._retire("This cell asks for a different group, so the workers restart.")
        yield

    def start(self, shape: Shape, screen: Screen) -> Group:
        if not ray.is_initialized():
            ray.init()
        places = placement.find_places(shape, screen.notice)
        if not self._quiet:
            workers, nodes = len(places), len({place.node for place in places})
            print(f"Starting {_count(workers, 'worker')} on {_count(nodes, 'node')}.", flush=True)
        try:
            self.group = Group(shape, places, self._frameworks)
        except WorkerDiedError:
            # Ray lists a dead node as alive for some seconds, so one may have been chosen.
            if {place.node for place in places} <= set(placement.live_nodes()):
                raise
            return self.start(shape, screen)
        return self.group

    def stop(self) -> None:
        group, self.group = self.group, None
        if group is not None:
            group.stop()


def _would_match(shape: Shape, group: Group) -> bool:
    nodes, limit = placement.live_nodes(), placement.node_limit()
    places = placement.assign_places(shape, nodes, limit)
    could_grow = shape.workers is None and len(nodes) < (limit or 0)
    return shape.cpus == group.shape.cpus and places == group.places and not could_grow


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
