"""Keeps one group of workers from cell to cell, for as long as it suits them."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Callable

import ray

from glue_ray_magics.common.private_names import MovedNameError
from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.driver import idle_watch
from glue_ray_magics.train.driver.group import Group
from glue_ray_magics.train.driver.nodes import live_nodes
from glue_ray_magics.train.driver.placement import Shape, count, make_plan, settle
from glue_ray_magics.train.driver.reservations import Reservation
from glue_ray_magics.train.driver.screen import Screen
from glue_ray_magics.train.driver.waiting import wait_for_room
from glue_ray_magics.train.errors import TrainingError, WorkerDiedError

_WATCH_SECONDS = 1.0
# Room that was free a moment ago is granted at once, unless other work was quicker.
_RESERVE_SECONDS = 5
_RESERVE_TRIES = 12
_RELEASED = (
    "Other work waits for GPUs, so the idle %%distributed workers were stopped. They start again "
    "with the next such cell."
)


class WarmGroup:
    """A runner has one. `retire` is the runner's way to end the group, and say what that loses.

    `irreplaceable` gives the names that a restart would lose.
    """

    def __init__(
        self,
        frameworks: Sequence[Framework],
        quiet: bool,
        retire: Callable[[str], None],
        irreplaceable: Callable[[], set[str]],
    ) -> None:
        self._frameworks = frameworks
        self._quiet = quiet
        self._retire = retire
        self._irreplaceable = irreplaceable
        self._busy = threading.RLock()  # held by a cell, and while the group is released
        self._asked = Shape()  # as the cell put it, which may leave the GPUs to us
        self._told_of_room = 0
        self._released: str | None = None  # for the next cell, as no cell may have been running
        self.group: Group | None = None

    @contextlib.contextmanager
    def in_use(self, shape: Shape) -> Iterator[None]:
        """Around a cell. It first retires a group that has died, or is not of this shape."""
        with self._busy:
            if self.group is not None and (reason := self._reason_to_restart(shape, self.group)):
                self._retire(reason)
            try:
                yield
            finally:
                if self.group is not None and self.group.is_connected:
                    self.group.request.withdraw()

    @contextlib.contextmanager
    def still_has(self, group: Group) -> Iterator[bool]:
        """Around work that only this group can do. Gives whether it is there, and whole."""
        with self._busy:
            yield self.group is group and not group.has_changed and group.find_death() is None

    def _reason_to_restart(self, asked: Shape, group: Group) -> str | None:
        if group.has_changed and group.is_connected:
            return "The group changed during the last cell, so the workers restart."
        if death := group.find_death():
            return f"{death} Restarting the workers."
        is_as_asked = asked == self._asked
        if is_as_asked and asked.workers == len(group.workers):
            return None
        offer = group.offer()
        if is_as_asked and asked.gpus is asked.min_workers is asked.workers is None:
            is_as_asked = bool(group.shape.gpus) or not any(node.gpus for node in offer.nodes)
        shape = group.shape if is_as_asked else settle(asked, offer)[0]
        plan, size = make_plan(shape, offer), len(group.workers)
        group.wanted = plan.wanted if not is_as_asked else max(group.wanted, plan.wanted)
        if not is_as_asked:
            is_alike = (shape.cpus, shape.gpus) == (group.shape.cpus, group.shape.gpus)
            is_here = collections.Counter(plan.places) == collections.Counter(group.places)
            if not (is_alike and is_here and size == plan.wanted):
                return "This cell asks for a different group, so the workers restart."
            self._asked, group.shape = asked, shape
        elif len(plan.places) > size:
            room = f"There is now room for {len(plan.places)} workers, not {size}"
            if not (kept := ", ".join(sorted(self._irreplaceable()))):
                return f"{room}, so the workers restart."
            if not self._quiet and len(plan.places) != self._told_of_room:
                self._told_of_room = len(plan.places)
                Screen().notice(f"{room}. --restart uses it, but loses the workers' own {kept}.")
        elif plan.missing_nodes:
            group.request.ask(shape, offer, plan, held=size)
        return None

    def start(self, shape: Shape, screen: Screen) -> Group:
        if not ray.is_initialized():
            ray.init()
        released, self._released = self._released, None
        if released and not self._quiet:
            screen.notice(released)
        for _ in range(_RESERVE_TRIES):
            settled, plan = wait_for_room(shape, screen.notice)
            if (reservation := _reserve(Reservation(plan.places))) is None:
                continue
            if not self._quiet:
                workers, nodes = count(len(plan.places), "worker"), count(plan.nodes, "node")
                each = f", with {plan.gpus:g} GPU{'s' * (plan.gpus > 1)} each" if plan.gpus else ""
                print(f"Starting {workers} on {nodes}{each}.", flush=True)
            try:
                group = Group(settled, plan, reservation, self._frameworks)
            except WorkerDiedError:
                # Ray lists a dead node as alive for some seconds, so one may have been chosen.
                if {place.node for place in plan.places} <= set(live_nodes()):
                    raise
                continue
            self.group, self._asked, self._told_of_room = group, shape, 0
            threading.Thread(target=self._watch, args=[group], daemon=True).start()
            return group
        raise TrainingError(
            "Ray does not reserve room for the workers, though its nodes seem to have it. Other "
            "work may hold all of a node's `memory`, or parts of each GPU: see `ray status`."
        )

    def stop(self) -> None:
        group, self.group = self.group, None
        if group is not None:
            group.stop()

    def _watch(self, group: Group) -> None:
        """Runs in a thread of its own for as long as the group does."""
        was_in_the_way = False
        while self.group is group:
            time.sleep(_WATCH_SECONDS)
            try:
                if not group.is_connected:
                    return
                group.request.withdraw_if_met()
                was_in_the_way = self._give_way(group, was_in_the_way)
            except MovedNameError:
                raise
            except Exception:
                continue  # A cell may be reconnecting to Ray at this moment.

    def _give_way(self, group: Group, was_in_the_way: bool) -> bool:
        """It takes two looks in a row, since work may wait for a moment and then be placed."""
        if not self._busy.acquire(blocking=False):
            return False
        try:
            is_in_the_way = self.group is group and idle_watch.is_in_the_way(group)
            if is_in_the_way and was_in_the_way:
                if lost := ", ".join(sorted(self._irreplaceable())):
                    self._released = (
                        f"The last workers gave way to other work, and their own {lost} went with "
                        "them."
                    )
                self._retire(_RELEASED)
            return is_in_the_way
        finally:
            self._busy.release()


def _reserve(reservation: Reservation) -> Reservation | None:
    try:
        # Short waits, because an interrupt cannot break one.
        if any(reservation.wait(1) for _ in range(_RESERVE_SECONDS)):
            return reservation
    except BaseException:
        reservation.release()
        raise
    reservation.release()
    return None
