"""Follows one cell on all ranks until it ends, well or badly."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from typing import Any, Callable

import ray

from glue_ray_magics.train import errors
from glue_ray_magics.train.core import messages as m
from glue_ray_magics.train.core.packing import Packed
from glue_ray_magics.train.driver import session_files
from glue_ray_magics.train.driver.group import Group
from glue_ray_magics.train.driver.panel import Panel
from glue_ray_magics.train.driver.screen import RankOutput, Screen
from glue_ray_magics.train.driver.stalls import StallWatch

# After one rank fails: how long the others get to fail alike, to stop, and to prove sound.
_ALIKE_SECONDS = 0.5
_STOP_SECONDS = 3.0
_PROBE_SECONDS = 3.0
# How long an error that merely echoes another rank's fault waits for that fault to show.
_CAUSE_SECONDS = 7.0


@dataclass(eq=False)
class Fit:
    """One fit of the cell, and the model to fall back on if its workers die."""

    panel: Panel
    payloads: dict[str, Packed] | None = None  # the model as of its last finished epoch
    ended: bool = False

    def keep(self, snapshot: m.Snapshot | None) -> None:
        if snapshot is not None:
            self.payloads = {
                name: dataclasses.replace(
                    packed, values={t: snapshot.values.get(t, v) for t, v in packed.values.items()}
                )
                for name, packed in (snapshot.payloads or self.payloads or {}).items()
            }


class Supervisor:
    """Polls the ranks during one cell and acts on their events. The runner makes one per cell."""

    def __init__(
        self,
        group: Group,
        screen: Screen,
        stall_seconds: float,
        pack_name: Callable[[str], dict[str, Packed]],
    ) -> None:
        self._pack_name = pack_name
        self._group = group
        self._screen = screen
        size = len(group.workers)
        self._watch = StallWatch(size, stall_seconds, time.monotonic())
        self._output = {stream: RankOutput(screen, stream, size) for stream in ("stdout", "stderr")}
        self._polls: dict[Any, int] = {}
        self._answers: list[dict[int, Any]] = [{} for _ in range(size)]
        self._deaths: dict[int, errors.WorkerDiedError] = {}
        self.finished: dict[int, m.Finished] = {}
        self.fits: list[Fit] = []

    def run(self, cell: m.Cell) -> None:
        """Returns when all ranks have finished well. Otherwise raises, and `stop` must follow."""
        shared = ray.put(cell)
        begun = self._group.call_all(m.Call.BEGIN, shared)
        self._polls = {call: rank for rank, call in enumerate(begun)}
        while not self._all_finished() and not self._has_fault():
            self._pump()
            notice = self._watch.check(time.monotonic())
            if notice:
                self._screen.notice(notice)
        if self._has_fault():
            raise self._diagnose()

    def stop(self) -> bool:
        """Stop every rank. Returns whether the group can be used again."""
        if self._deaths:
            return False
        if not self._all_finished():
            begun = self._group.ask_all(m.Call.HOLD, _STOP_SECONDS)
            if begun is None:
                return False
            self._group.ask_all(m.Call.STOP_AT, _STOP_SECONDS, max(begun))
            # An interrupt may have cost us a poll's answer; an extra poll does no harm.
            for rank in set(range(len(begun))) - set(self._polls.values()) - self.finished.keys():
                self._poll(rank)
            self._pump_for(_STOP_SECONDS, self._all_finished)
        return self._all_finished() and all(
            self._group.ask_all(m.Call.IS_SOUND, _PROBE_SECONDS) or [0]
        )

    @property
    def has_deaths(self) -> bool:
        return bool(self._deaths)

    def close(self, outcome: str) -> None:
        for output in self._output.values():
            output.release(everything=True)
        for fit in self.fits:
            if not fit.ended:
                self._end_panel(fit, outcome)

    def _all_finished(self) -> bool:
        return len(self.finished) == len(self._answers)

    def _failures(self, echoes: bool) -> dict[int, m.Failure]:
        failures = {rank: done.failure for rank, done in self.finished.items() if done.failure}
        return {
            rank: failure for rank, failure in failures.items() if echoes or not failure.is_echo
        }

    def _has_fault(self) -> bool:
        return bool(self._deaths or self._failures(echoes=True))

    def _diagnose(self) -> errors.TrainingError:
        def cause_is_known() -> bool:
            return bool(self._deaths or self._failures(echoes=False)) or self._all_finished()

        self._pump_for(_CAUSE_SECONDS, cause_is_known)
        self._pump_for(_ALIKE_SECONDS, lambda: bool(self._deaths) or self._all_finished())
        failures = self._failures(echoes=False)
        if not failures:
            for rank in range(len(self._answers)):
                if self._watch.is_silent(rank, time.monotonic()):
                    self._deaths.setdefault(rank, self._group.death_of(rank, None))
            if self._deaths:
                return next(iter(self._deaths.values()))
            failures = self._failures(echoes=True)
        first = next(iter(failures.values()))
        ranks = tuple(sorted(rank for rank, other in failures.items() if other.kind == first.kind))
        first = failures[ranks[0]]
        if first.is_ours and hasattr(errors, first.kind):
            return getattr(errors, first.kind)(first.message)  # type: ignore[no-any-return]
        message = f"{first.kind} on {errors.name_ranks(ranks)}: {first.message}"
        return errors.WorkerError(message.rstrip(": "), ranks, first.kind, first.trace)

    def _pump_for(self, seconds: float, enough: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while self._polls and not enough() and time.monotonic() < deadline:
            self._pump()

    def _poll(self, rank: int) -> None:
        self._polls[self._group.call(rank, m.Call.POLL, self._answers[rank])] = rank
        self._answers[rank] = {}

    def _pump(self) -> None:
        ready, _ = ray.wait(list(self._polls), timeout=0.1)
        for call in ready:
            rank = self._polls[call]
            try:
                reply = ray.get(call)
            except ray.exceptions.RayError as error:
                del self._polls[call]
                self._deaths[rank] = self._group.death_of(rank, error)
                continue
            del self._polls[call]
            if reply is not None:  # `begin` answers nothing
                events, status = reply
                self._watch.hear(rank, status, time.monotonic())
                for event in events:
                    self._handle(rank, event)
            if rank not in self.finished:
                self._poll(rank)
        for output in self._output.values():
            output.release()
        if self.fits and not self.fits[-1].ended:
            panel = self.fits[-1].panel
            panel.current = self._watch.statuses[0].progress or panel.current
            panel.workers = self._worker_states(None)
            self._screen.draw(panel)

    def _handle(self, rank: int, event: m.Event) -> Any:
        if isinstance(event, m.Question):
            try:
                answer = self._handle(rank, event.event)
            except OSError as error:
                answer = error
            self._answers[rank][event.number] = answer
        elif isinstance(event, m.Text):
            self._output[event.stream].add(rank, event.text)
        elif isinstance(event, m.Display):
            self._screen.display(event.bundle)
        elif isinstance(event, m.Notice):
            self._screen.notice(event.text)
        elif isinstance(event, m.PanelNote):
            if self.fits and not self.fits[-1].ended:
                self.fits[-1].panel.notes.append(event.text)
        elif isinstance(event, m.WriteFiles):
            session_files.write_files(event)
        elif isinstance(event, m.ReadFiles):
            return session_files.read_files(event)
        elif isinstance(event, m.NameWanted):
            return self._pack_name(event.name)
        elif isinstance(event, m.Finished):
            self.finished[rank] = event
            self._watch.finish(rank, time.monotonic())
        else:
            self._follow_fit(event)
        return None

    def _follow_fit(self, event: m.FitStarted | m.EpochEnded | m.FitEnded) -> None:
        if isinstance(event, m.FitStarted):
            self.fits.append(Fit(Panel(dataclasses.replace(event, snapshot=None))))
            self.fits[-1].keep(event.snapshot)
            self._screen.draw(self.fits[-1].panel)
            return
        fit = next(fit for fit in reversed(self.fits) if not fit.ended)
        fit.keep(event.snapshot)
        # A cell that fits in a loop must not pile up a model for each turn.
        for earlier in self.fits[: self.fits.index(fit)]:
            if earlier.payloads and fit.payloads and earlier.payloads.keys() <= fit.payloads.keys():
                earlier.payloads = None
        if isinstance(event, m.EpochEnded):
            fit.panel.epochs.append(event.progress)
            self._screen.draw(fit.panel)
        else:
            fit.ended = True
            self._end_panel(fit, "stopped early" if event.stopped_early else "done")

    def _end_panel(self, fit: Fit, outcome: str) -> None:
        fit.panel.outcome = outcome
        fit.panel.workers = self._worker_states("done" if fit.ended else "stopped")
        self._screen.draw(fit.panel)

    def _worker_states(self, final: str | None) -> list[str]:
        states, failures = [], self._failures(echoes=False)
        for rank, (place, status) in enumerate(zip(self._group.places, self._watch.statuses)):
            if rank in self._deaths:
                state = "died"
            elif rank in failures:
                state = f"raised {failures[rank].kind}"
            elif self._watch.is_silent(rank, time.monotonic()):
                state = "does not answer"
            else:
                state = final or ("waiting" if status.blocked is m.Wait.PEERS else status.activity)
            states.append(f"{state}, on node {place.node.id[:8]} at {place.node.host}")
        return states
