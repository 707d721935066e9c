"""Runs source code on a warm group of workers, as if they shared a namespace with the caller."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import ray

from glue_ray_magics.common import surroundings
from glue_ray_magics.link.errors import GlueRayError
from glue_ray_magics.train.core import large_arrays, names
from glue_ray_magics.train.core.framework import Framework
from glue_ray_magics.train.core.messages import (
    Call,
    Cell,
    JupyterMessage,
    Progress,
    Recovery,
    Returns,
)
from glue_ray_magics.train.core.packing import Packer, remember_source
from glue_ray_magics.train.driver import fits
from glue_ray_magics.train.driver.fits import Fit
from glue_ray_magics.train.driver.group import Group
from glue_ray_magics.train.driver.membership import Restarts, out_of_restarts
from glue_ray_magics.train.driver.mirror import Mirror, Shipment
from glue_ray_magics.train.driver.placement import Shape
from glue_ray_magics.train.driver.repeatable import is_repeatable
from glue_ray_magics.train.driver.resume_points import ResumePoints, snapshot_seconds
from glue_ray_magics.train.driver.screen import Screen, notebook_shell
from glue_ray_magics.train.driver.stalls import stall_timeout
from glue_ray_magics.train.driver.supervisor import Supervisor
from glue_ray_magics.train.driver.warm_group import WarmGroup
from glue_ray_magics.train.driver.widgets import Widgets
from glue_ray_magics.train.errors import (
    CheckpointError,
    TrainingError,
    TravelError,
    WorkerDiedError,
    WorkerError,
)
from glue_ray_magics.train.frameworks import FRAMEWORKS

_numbers = itertools.count(1)
# How long a rank that does not stop gets to hand over its names before it is ended.
_SALVAGE_SECONDS = 15
_NO_FIT = "--checkpoint takes snapshots only in a fit that the workers share, and none was seen."
_WIDGET_IS_GONE = "The workers that had this widget have stopped. Run its cell again."
# A cell that mentions one of these may add a callback to an earlier cell's widget.
_ADDS_CALLBACKS = frozenset({"observe", "on_click", "on_submit", "on_msg"})


@dataclass
class _Request:
    """One cell to run, and what lasts from one run of it to the next."""

    source: str
    shape: Shape
    scope: bool
    bring_back: set[str] | None
    checks: bool
    restarts: Restarts
    points: ResumePoints
    fits: list[Fit] = field(default_factory=list)
    is_repeated: bool = False
    to_widget: JupyterMessage | None = None  # see `Cell`


class _AllLost(Exception):
    """No worker could take over, and the cell is to run again on new ones."""


class Runner:
    """What `%%distributed` and the two trainer classes run their cells with."""

    def __init__(
        self,
        namespace: dict[str, Any],
        hidden: dict[str, Any] | None = None,
        quiet: bool = False,
        frameworks: Sequence[Framework] = FRAMEWORKS,
    ) -> None:
        """A `quiet` runner says nothing about its workers and their variables."""
        self._namespace = namespace
        self._packer = Packer(namespace, frameworks)
        self._mirror = Mirror(self._packer, hidden)
        self._quiet = quiet
        self._widgets = Widgets()
        self._callbacks_read: frozenset[str] = frozenset()
        self._screen = Screen()
        self.stopped_at = ""  # the user's lines where an interrupt found the latest cell
        self._warm = WarmGroup(frameworks, quiet, self.stop, self._mirror.irreplaceable)
        self._finished_epochs: list[Progress] = []

    def run(
        self,
        source: str,
        shape: Shape,
        scope: bool = True,
        bring_back: set[str] | None = None,
        checks: bool = True,
        max_restarts: int = 0,
        checkpoint: str | None = None,
    ) -> Any:
        """Returns the value of the last expression on rank 0."""
        self._screen, self.stopped_at = Screen(self._widgets), ""
        points = ResumePoints(checkpoint, self._screen.notice)
        request = _Request(source, shape, scope, bring_back, checks, Restarts(max_restarts), points)
        with self._warm.in_use(shape):
            try:
                result = self._run_to_its_end(request)
            except BaseException:
                points.close(has_ended_well=False)
                raise
        points.close(has_ended_well=True)
        return result

    def _pass_to_widget(self, made_by: _Request, group: Group, message: JupyterMessage) -> None:
        """The callbacks run as a cell does: on every rank, and with the session's variables."""
        self._screen = Screen(self._widgets)
        with self._warm.still_has(group) as is_there:
            if not is_there:
                self._screen.notice(_WIDGET_IS_GONE)
                return
            try:
                self._run(dataclasses.replace(made_by, fits=[], to_widget=message))
            except GlueRayError:
                notebook_shell().showtraceback()  # The comm's manager would only log it.

    def _names_of(self, request: _Request, code: CodeType) -> names.CellNames:
        found = names.analyse(request.source, self._packer.reserved)
        if request.to_widget is None:
            if found.usage.words & _ADDS_CALLBACKS:
                self._callbacks_read |= names.usage_of(code).reads
            return found
        # A callback may read any of these. As if assigned, one that cannot travel is no error.
        reads = names.usage_of(code).reads | self._callbacks_read
        return names.CellNames(names.Usage(reads, found.usage.words), reads - self._packer.reserved)

    def _run_to_its_end(self, request: _Request) -> Any:
        while True:
            try:
                return self._run(request)
            except _AllLost:
                request.is_repeated = True
            except BaseException:
                if request.is_repeated and self._warm.group is None:  # No new workers came.
                    self._restore_models(request.fits)
                raise

    def _run(self, request: _Request) -> Any:
        source = request.source
        number = next(_numbers)
        filename = f"<distributed cell {number}>"
        remember_source(filename, source.splitlines(keepends=True))
        code = _compiled(source, filename)
        cell_names, patience = self._names_of(request, code), stall_timeout()
        if request.to_widget is None:
            self._retire_outdated_group()
        shipment = self._mirror.prepare(cell_names)
        group = self._warm.group or self._warm.start(request.shape, self._screen)
        points = ResumePoints(None, self._screen.notice)
        again = dataclasses.replace(
            request, restarts=Restarts(0), points=points, fits=[], is_repeated=False
        )
        self._screen.to_workers = functools.partial(self._pass_to_widget, again, group)
        # A framework's special mode has its own loops, which cannot go on after a loss.
        is_plain, is_stored = not shipment.modes, request.points.folder is not None
        if is_stored and not is_plain:
            raise CheckpointError(
                "--checkpoint cannot resume a cell that uses a strategy. Remove the strategy's "
                "code, which the cell does not need, or save with ModelCheckpoint."
            )
        mentions_fit = "fit" in shipment.usage.words
        if is_stored and not mentions_fit:
            self._screen.notice(_NO_FIT)
        recovery = Recovery(
            survives=is_plain and request.restarts.most > 0,
            is_stored=is_stored,
            resumes=is_stored or request.is_repeated,
            may_grow=len(group.workers) < group.wanted,
            seconds=snapshot_seconds(),
        )
        cell = Cell(
            number,
            source,
            filename,
            request.scope,
            request.checks,
            os.getcwd(),
            large_arrays.store(shipment.payloads),
            shipment.drop,
            shipment.imports,
            shipment.usage,
            shipment.modes,
            request.bring_back,
            state=shipment.state,
            libraries=shipment.libraries,
            home=surroundings.here().home,
            registrations=shipment.registrations,
            on_request=shipment.on_request,
            recovery=recovery,
            joined=shipment.joined,
            request_id=self._screen.request_id,
            figure_options=self._screen.figure_options,
            to_widget=request.to_widget,
        )
        supervisor = Supervisor(
            group,
            cell,
            self._screen,
            patience,
            self._mirror.answer,
            request.restarts,
            request.points,
            request.fits,
        )
        try:
            self._mirror.sent(shipment)
            supervisor.run()
            supervisor.close("done")
            if is_stored and mentions_fit and not supervisor.fits:
                self._screen.notice(_NO_FIT)
            self._tell_of_totals(supervisor)
            return self._bring_back(group, supervisor)[0]
        except BaseException as error:
            if isinstance(error, WorkerDiedError) and self._can_repeat(request, cell, supervisor):
                if request.restarts.used < request.restarts.most:
                    self._prepare_to_repeat(request, supervisor, error)
                    raise _AllLost from None
                error = out_of_restarts(error, request.restarts)
            touched = set(shipment.usage.reads | cell_names.assigns)
            way_on = fits.way_on(supervisor.fits)
            self._recover(group, supervisor, error, touched, cell_names)
            self.stopped_at = supervisor.stopped_at()
            cause = _withheld_name(error, shipment)
            if cause is not None:
                raise cause from None
            if isinstance(error, WorkerDiedError):
                raise (WorkerDiedError(f"{error} {way_on}") if way_on else error) from None
            raise
        finally:
            if supervisor.fits:
                self._finished_epochs = supervisor.fits[-1].panel.epochs

    def _tell_of_totals(self, supervisor: Supervisor) -> None:
        first, *others = (done.totals for done in supervisor.finished.values())
        differing = [
            n for n in sorted(first) if any(o.get(n, first[n]) != first[n] for o in others)
        ]
        if differing:
            self._screen.notice(
                f"Each rank has its own {', '.join(f'`{name}`' for name in differing)}, from its "
                "own rows, and the session gets rank 0's. For all rows, use shard.sum(...) or "
                "shard.gather(...)."
            )

    def _can_repeat(self, request: _Request, cell: Cell, supervisor: Supervisor) -> bool:
        """Whether a cell whose every member was lost in a fit may run again, to resume that."""
        is_in_a_fit = bool(request.fits) and not request.fits[-1].ended
        if supervisor.membership.members or not (cell.recovery.survives and is_in_a_fit):
            return False
        if request.fits[-1].panel.fit.is_loop:
            return False
        if not request.points.has_all or cell.usage.reads & self._mirror.only_on_workers:
            return False
        # Whoever asks for a checkpoint has written the cell to be run again.
        return cell.recovery.is_stored or is_repeatable(cell.source, cell.usage, self._namespace)

    def _prepare_to_repeat(self, request: _Request, supervisor: Supervisor, death: object) -> None:
        request.restarts.used += 1
        supervisor.close("resuming")
        self.stop(f"{death} No other has run the cell, so it runs again ({request.restarts}).")

    def take_finished_epochs(self) -> list[Progress]:
        """The epochs that the latest fit finished, also if it then failed. They are given once."""
        epochs, self._finished_epochs = self._finished_epochs, []
        return epochs

    def stop(self, reason: str | None = None, also_lost: set[str] | None = None) -> None:
        """End the workers. The next `run` starts new ones."""
        if self._warm.group is None:
            return
        gone = self._mirror.only_on_workers | (also_lost or set())
        lost = sorted(name for name in gone if not name.startswith("_"))
        self._mirror.forget_workers()
        self._warm.stop()
        if reason is not None:
            loss = f"Lost with them: {', '.join(lost)}." if lost else "No names were lost."
            self._say(f"{reason} {loss}")

    def _say(self, text: str) -> None:
        if not self._quiet:
            self._screen.notice(text)

    def _retire_outdated_group(self) -> None:
        reloaded, group = self._mirror.reloaded_modules(), self._warm.group
        if group is not None and reloaded:
            # Reloading there would miss the subclasses, instances and traces of the old code.
            answers = group.ask_all(Call.HAS_IMPORTED, 30, reloaded) or [reloaded]
            copies = surroundings.here().modules.outdated_copies.intersection(reloaded)
            if stale := ", ".join(sorted(copies.union(*answers))):
                self.stop(f"The code of {stale} has changed, so the workers restart.")

    def _bring_back(self, group: Group, supervisor: Supervisor) -> tuple[Any, set[str]]:
        """The value of the last expression, and the names that came."""
        leader = supervisor.membership.leader
        try:
            returns: Returns = ray.get(group.call(leader, Call.COLLECT))
        except ray.exceptions.RayActorError as error:
            raise group.death_of(leader, error, 0) from None
        assigned = [done.assigned for done in supervisor.finished.values()]
        uneven = set.union(*assigned) - set.intersection(*assigned)
        result, stayed = self._mirror.receive(returns, uneven)
        for name, reason in sorted(stayed.items()):
            if name == "_":  # IPython's last output, which a cell uses for what it throws away
                continue
            if name in self._namespace:
                self._say(f"`{name}` stays on the workers; the session keeps its earlier value.")
            elif reason:
                self._say(
                    f"`{name}` stays on the workers, for later %%distributed cells: {reason}."
                )
        return returns.shown or result, returns.payloads.keys() - stayed.keys()

    def _recover(
        self,
        group: Group,
        supervisor: Supervisor,
        error: BaseException,
        touched: set[str],
        cell_names: names.CellNames,
    ) -> None:
        """Leave the session with all that can be saved, and a group that works or none."""
        self._mirror.forget(touched)
        saved: set[str] = set()
        has_models, leader = False, supervisor.membership.leader
        try:
            is_sound = supervisor.stop()
            if leader in supervisor.finished:
                saved = self._bring_back(group, supervisor)[1]
                has_models = not supervisor.has_deaths
            else:  # It may be in the middle of a step, so a fit's snapshot is the better model.
                returns = ray.get(group.call(leader, Call.SALVAGE), timeout=_SALVAGE_SECONDS)
                saved = self._mirror.restore(returns.payloads)
        except (Exception, KeyboardInterrupt):  # A second interrupt means: do not wait.
            is_sound = False
        if not is_sound:
            group.stop()
        supervisor.close("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        if not has_models:
            saved |= self._restore_models(supervisor.fits)
        if not is_sound:
            lost = set(cell_names.assigns - saved)
            if supervisor.finished:
                lost &= set.union(*(done.assigned for done in supervisor.finished.values()))
            self.stop("The workers were stopped, and restart with the next cell.", lost)

    def _restore_models(self, begun: list[Fit]) -> set[str]:
        """Each as of its last finished epoch. Returns the names that came."""
        saved: set[str] = set()
        for fit in begun:
            payloads, fit.payloads = fit.payloads, None
            if payloads:
                saved |= self._mirror.restore(payloads)
                if fit.panel.epochs and not fit.panel.fit.is_loop:
                    name, epoch = fit.panel.fit.model, fit.panel.epochs[-1].epoch + 1
                    self._say(f"The session has the model {name} as of epoch {epoch}.")
        return saved


def _compiled(source: str, filename: str) -> CodeType:
    code = compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    assert isinstance(code, CodeType)
    if code.co_flags & inspect.CO_COROUTINE:
        raise TrainingError(
            "The workers have no event loop, so this cell cannot `await` outside a function. "
            "Await in an ordinary cell, or use asyncio.run() here."
        )
    return code


def _withheld_name(error: BaseException, shipment: Shipment) -> TravelError | None:
    if isinstance(error, WorkerError) and error.kind == "NameError":
        return next((why for n, why in shipment.withheld.items() if f"'{n}'" in str(error)), None)
    return None
