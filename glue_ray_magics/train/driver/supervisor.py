"""Follows one cell on all ranks until it ends, well or badly."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable

import ray

from glue_ray_magics.train import errors
from glue_ray_magics.train.core import messages as m
from glue_ray_magics.train.core.packing import Packed
from glue_ray_magics.train.driver import fits, session_files
from glue_ray_magics.train.driver.fits import Fit
from glue_ray_magics.train.driver.group import Group
from glue_ray_magics.train.driver.interrupt_shield import InterruptShield
from glue_ray_magics.train.driver.membership import Membership, Restarts
from glue_ray_magics.train.driver.prompts import Answers
from glue_ray_magics.train.driver.resume_points import ResumePoints
from glue_ray_magics.train.driver.screen import RankOutput, Screen
from glue_ray_magics.train.driver.stalls import StallWatch

# After one rank fails: how long the others get to fail alike, to stop, and to prove sound.
_ALIKE_SECONDS = 0.5
_STOP_SECONDS = 3.0
_PROBE_SECONDS = 3.0
# How long an error that merely echoes another rank's fault waits for that fault to show.
_CAUSE_SECONDS = 7.0


class Supervisor:
    """The runner makes one for each run of a cell. It goes by slots, and users see ranks."""

    def __init__(
        self,
        group: Group,
        cell: m.Cell,
        screen: Screen,
        stall_seconds: float,
        pack_name: Callable[[str], dict[str, Packed]],
        restarts: Restarts,
        points: ResumePoints,
        earlier_fits: list[Fit],
    ) -> None:
        self._group = group
        self._cell = cell
        self._screen = screen
        self._stall_seconds = stall_seconds
        self._pack_name = pack_name
        self._points = points
        self.membership = Membership(group, cell, restarts, screen.notice)
        self._ranks = self.membership.ranks
        size = len(self._ranks)
        self._watch = StallWatch(size, stall_seconds, time.monotonic())
        self._output = {stream: RankOutput(screen, stream, size) for stream in ("stdout", "stderr")}
        self._polls: dict[Any, int] = {}
        self._answers: dict[int, dict[int, Any]] = {}
        self._input = Answers()
        self._shield = InterruptShield()
        self._is_stopping = False
        self.finished: dict[int, m.Finished] = {}  # of the members
        self.fits = earlier_fits

    def run(self) -> None:
        """Returns when all ranks have finished well. Otherwise raises, and `stop` must follow."""
        self._begin(self._cell, self._ranks)
        while not self._all_finished() and not self._has_fault():
            self._pump()
            self._watch_for_stalls()
            if self._open_fit and self._open_fit.panel.fit.takes_guests:
                self.membership.look_for_guests()
        if self._has_fault():
            self._is_stopping = True
            raise self._diagnose()

    def _begin(self, cell: m.Cell, slots: list[int]) -> None:
        shared = ray.put(cell)
        self._polls.update({self._group.call(slot, m.Call.BEGIN, shared): slot for slot in slots})

    def _watch_for_stalls(self) -> None:
        try:
            notice = self._watch.check(time.monotonic())
        except errors.StallError:
            if not (self._cell.recovery.survives and self._lose_the_silent()):
                raise
        else:
            if notice:
                self._screen.notice(notice)

    def _lose_the_silent(self) -> bool:
        now = time.monotonic()
        silent = [slot for rank, slot in enumerate(self._ranks) if self._watch.is_silent(rank, now)]
        for slot in silent:
            self._lose(slot, None)
        return bool(silent)

    def _lose(self, slot: int, error: Exception | None) -> None:
        self._polls = {call: other for call, other in self._polls.items() if other != slot}
        self.membership.lose(slot, error)
        self._follow_ranks()

    def _follow_ranks(self) -> None:
        """After anything that may have changed who is which rank."""
        self.membership.check_finished(set(self.finished))
        if self._ranks != self.membership.ranks and self.membership.fatal is None:
            self._ranks = self.membership.ranks
            self._watch_afresh()

    def _watch_afresh(self) -> None:
        now = time.monotonic()
        self._watch = StallWatch(len(self._ranks), self._stall_seconds, now)
        for slot in self.finished.keys() & set(self._ranks):
            self._watch.finish(self._ranks.index(slot), now)

    def stop(self) -> bool:
        """Stop every rank. Returns whether the group can be used again."""
        self._is_stopping = True
        if self.has_deaths:
            return False
        if not self._all_finished():
            begun = self._ask_ranks(m.Call.HOLD, _STOP_SECONDS)
            if begun is None:
                return False
            self._ask_ranks(m.Call.STOP_AT, _STOP_SECONDS, max(begun))
            # An interrupt at a prompt leaves that rank without a poll; an extra poll does no harm.
            for slot in set(self._ranks) - set(self._polls.values()) - self.finished.keys():
                self._poll(slot)
            self._pump_for(_STOP_SECONDS, self._all_finished)
        return self._all_finished() and all(self._ask_ranks(m.Call.IS_SOUND, _PROBE_SECONDS) or [0])

    def _ask_ranks(self, call: m.Call, seconds: float, *args: object) -> list[Any] | None:
        """None if any fails or is late."""
        calls = [self._group.call(slot, call, *args) for slot in self.membership.ranks]
        with contextlib.suppress(ray.exceptions.RayError):
            return list(ray.get(calls, timeout=seconds))
        return None

    @property
    def has_deaths(self) -> bool:
        """Whether a death may have left the survivors in the middle of a step."""
        kinds = {failure.kind for failure in self._failures(echoes=True).values()}
        is_unmended = bool(self.membership.fatal or self.membership.unmended)
        return is_unmended or errors.WorkerDiedError.__name__ in kinds

    @property
    def _open_fit(self) -> Fit | None:
        fit = self.fits[-1] if self.fits else None
        return fit if fit is not None and fit.panel.outcome is None else None

    def close(self, outcome: str) -> None:
        for output in self._output.values():
            output.release(everything=True)
        self.membership.close(has_ended_well=outcome == "done")
        for fit in self.fits:
            if not fit.ended:
                self._end_panel(fit, outcome)

    def _all_finished(self) -> bool:
        return self.finished.keys() >= set(self.membership.members)

    def _failures(self, echoes: bool) -> dict[int, m.Failure]:
        """By rank."""
        failures = {
            rank: failure
            for rank, slot in enumerate(self._ranks)
            if slot in self.finished and (failure := self.finished[slot].failure)
        }
        return {
            rank: failure for rank, failure in failures.items() if echoes or not failure.is_echo
        }

    def _has_fault(self) -> bool:
        return bool(self.membership.fatal or self._failures(echoes=True))

    def _death(self) -> errors.WorkerDiedError | None:
        return self.membership.fatal or next(iter(self.membership.unmended), None)

    def _diagnose(self) -> errors.TrainingError:
        def cause_is_known() -> bool:
            return bool(self._death() or self._failures(echoes=False)) or self._all_finished()

        self._pump_for(_CAUSE_SECONDS, cause_is_known)
        self._pump_for(_ALIKE_SECONDS, lambda: bool(self._death()) or self._all_finished())
        failures = self._failures(echoes=False)
        if not failures:
            self._lose_the_silent()
            if (death := self._death()) is not None:
                return death
            failures = self._failures(echoes=True)
        first = next(iter(failures.values()))
        ranks = tuple(sorted(rank for rank, other in failures.items() if other.kind == first.kind))
        first = failures[ranks[0]]
        if first.is_ours and hasattr(errors, first.kind):
            return getattr(errors, first.kind)(first.message)  # type: ignore[no-any-return]
        message = f"{first.kind} on {errors.name_ranks(ranks)}: {first.message}"
        return errors.WorkerError(
            message.rstrip(": "),
            ranks,
            first.kind,
            first.trace,
            first.own_lines,
            first.is_shortened,
        )

    def stopped_at(self) -> str:
        """After `stop`: the user's lines that rank 0 was in, as far as they are known."""
        failure = self._failures(echoes=True).get(0)
        if failure is not None:
            return failure.own_lines
        line = "" if self._ranks[0] in self.finished else self._watch.statuses[0].line
        return line and f"Rank 0 was at {line}"

    def _pump_for(self, seconds: float, enough: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while self._polls and not enough() and time.monotonic() < deadline:
            self._pump()

    def _poll(self, slot: int) -> None:
        self._polls[self._group.call(slot, m.Call.POLL, self._answers.pop(slot, {}))] = slot

    def _pump(self) -> None:
        ready, _ = ray.wait(list(self._polls), timeout=0.1)
        with self._shield.raised():
            for call in ready:
                self._take_answer(call)
            for output in self._output.values():
                output.release()
        if (fit := self._open_fit) is not None:
            fit.panel.advance(self._watch.statuses[0].progress)
            fit.panel.workers = self._worker_states(None)
            self._screen.draw(fit.panel)

    def _take_answer(self, call: Any) -> None:
        slot = self._polls[call]
        try:
            reply = ray.get(call)
        except ray.exceptions.RayError as error:
            self._lose(slot, error)
            return
        del self._polls[call]
        events, status = reply or ([], None)  # `begin` answers nothing
        if status is not None and slot in self._ranks:
            self._watch.hear(self._ranks.index(slot), status, time.monotonic())
        for event in events:
            self._handle(slot, event)
        if slot not in self.finished and not any(isinstance(e, m.Finished) for e in events):
            self._poll(slot)

    def _handle(self, slot: int, event: m.Event) -> Any:
        members = self.membership.members
        if isinstance(event, m.Question):
            try:
                answer = self._handle(slot, event.event)
            except (OSError, errors.CheckpointError) as error:
                answer = error
            self._answers.setdefault(slot, {})[event.number] = answer
        elif isinstance(event, m.WriteFiles):
            session_files.write_files(event)
        elif isinstance(event, m.ReadFiles):
            return session_files.read_files(event)
        elif isinstance(event, m.NameWanted):
            return self._pack_name(event.name)
        elif isinstance(event, m.InputWanted):
            return self._read_input(event)
        elif isinstance(event, m.ResumePoint):
            self._points.keep(event)
        elif isinstance(event, m.LoopKept):
            fits.keep_loop(self.fits, event)
        elif isinstance(event, m.PointsWanted):
            return self._points.of(event.fit), self._points.folder
        elif isinstance(event, (m.Finished, m.Regroup, m.Invitation)):
            self._follow_group(slot, event)
        elif isinstance(event, (m.FitStarted, m.EpochEnded, m.FitEnded)):
            self._follow_fit(event)
        elif slot in members:  # A guest only repeats what they say.
            self._show(members.index(slot), event)
        return None

    def _read_input(self, wanted: m.InputWanted) -> str | Exception | None:
        answer = self._input.earlier(wanted)
        if answer is None and wanted.may_prompt and not (self._is_stopping or self._has_fault()):
            with self._shield.lowered():
                answer = self._input.ask(wanted)
            self._watch_afresh()  # The user's time is no rank's stall.
        return answer

    def _show(self, rank: int, event: m.Event) -> None:
        if isinstance(event, m.Text):
            self._output[event.stream].add(rank, event.text)
        elif isinstance(event, m.JupyterMessage):
            self._screen.publish(event)
        elif isinstance(event, m.Notice):
            self._screen.notice(event.text)
        elif isinstance(event, m.Resumed):
            if not self.membership.tell(event.text) and event.text:
                self._screen.notice(event.text)
        elif isinstance(event, m.PanelNote) and (fit := self._open_fit) is not None:
            fit.panel.add_note(event.text)

    def _follow_group(self, slot: int, event: m.Finished | m.Regroup | m.Invitation) -> None:
        membership = self.membership
        if isinstance(event, m.Finished):
            if slot in membership.members:
                self.finished[slot] = event
                self._watch.finish(self._ranks.index(slot), time.monotonic())
            membership.note_finish(slot, event)
        elif self._is_stopping:
            return
        elif isinstance(event, m.Regroup):
            membership.hear(slot, event)
        elif isinstance(event.cell, str):
            membership.stop_inviting(event.cell)
        else:
            self._begin(event.cell, membership.take_spares())
        self._follow_ranks()

    def _follow_fit(self, event: m.FitStarted | m.EpochEnded | m.FitEnded) -> None:
        fit = fits.follow(self.fits, event)
        if not isinstance(event, m.EpochEnded):
            self.membership.withdraw_invitations()
        if isinstance(event, m.FitEnded):
            self._end_panel(fit, "stopped early" if event.stopped_early else "done")
        else:
            self._screen.draw(fit.panel)

    def _end_panel(self, fit: Fit, outcome: str) -> None:
        fit.panel.outcome = outcome
        fit.panel.workers = self._worker_states("done" if fit.ended else "stopped")
        self._screen.draw(fit.panel)

    def _worker_states(self, final: str | None) -> list[str]:
        states, failures = [], self._failures(echoes=False)
        for rank, (slot, status) in enumerate(zip(self._ranks, self._watch.statuses)):
            if slot in self._group.lost:
                state = "died"
            elif rank in failures:
                state = f"raised {failures[rank].kind}"
            elif self._watch.is_silent(rank, time.monotonic()):
                state = "does not answer"
            else:
                state = final or ("waiting" if status.blocked is m.Wait.PEERS else status.activity)
            node = self._group.places[slot].node
            states.append(f"{state}, on node {node.id[:8]} at {node.host}")
        return states
