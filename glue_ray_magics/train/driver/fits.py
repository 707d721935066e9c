"""A cell's fits as the session follows them: a panel for each, and the model to fall back on."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass

from glue_ray_magics.train.core import messages as m
from glue_ray_magics.train.core.packing import Packed
from glue_ray_magics.train.driver.pace import Pace
from glue_ray_magics.train.driver.panel import Panel


@dataclass(eq=False)
class Fit:
    """One fit of the cell, and the model to fall back on if its workers die."""

    panel: Panel
    payloads: dict[str, Packed] | None = None  # the model as of its last finished epoch
    ended: bool = False
    moment: str = ""  # when a loop of the cell's own took `payloads`
    names: tuple[str, ...] = ()  # of the models and optimizers among those

    def keep(self, snapshot: m.Snapshot | None) -> None:
        if snapshot is not None:
            self.payloads = {
                name: dataclasses.replace(
                    packed, values={t: snapshot.values.get(t, v) for t, v in packed.values.items()}
                )
                for name, packed in (snapshot.payloads or self.payloads or {}).items()
            }


def follow(fits: list[Fit], event: m.FitStarted | m.EpochEnded | m.FitEnded) -> Fit:
    """Bring the list up to date. Returns the fit that the event is about."""
    if isinstance(event, m.FitStarted):
        started = dataclasses.replace(event, snapshot=None)
        # One that is resumed keeps its panel, and its model until an epoch has renewed that.
        fit = next((f for f in fits if event.number and f.panel.fit.number == event.number), None)
        if fit is None:
            fit = Fit(Panel(started))
            fit.keep(event.snapshot)
        else:
            fits.remove(fit)
            fit.panel.fit, fit.panel.outcome, fit.ended = started, None, False
            fit.panel.pace = Pace()  # The step is traced again.
        fits.append(fit)
        return fit
    fit = next(fit for fit in reversed(fits) if not fit.ended)
    fit.keep(event.snapshot)
    # A cell that fits in a loop must not pile up a model for each turn.
    for earlier in fits[: fits.index(fit)]:
        if earlier.payloads and fit.payloads and earlier.payloads.keys() <= fit.payloads.keys():
            earlier.payloads = None
    if isinstance(event, m.EpochEnded):
        fit.panel.end_epoch(event.progress, time.monotonic())
    else:
        fit.ended = True
    return fit


def keep_loop(fits: list[Fit], event: m.LoopKept) -> None:
    for fit in fits:
        if fit.panel.fit.is_loop:
            fit.payloads = None  # Each time has all of the cell's models.
    fits[-1].payloads, fits[-1].moment, fits[-1].names = event.payloads, event.moment, event.names


def way_on(fits: list[Fit]) -> str:
    """For the error after a death: what is left of a loop of the cell's own, and how to go on."""
    kept = next((fit for fit in fits if fit.moment and fit.payloads), None)
    if kept is None:
        return ""
    names = ", ".join(f"`{name}`" for name in kept.names)
    return (
        f"The session has {names} as of {kept.moment}. To go on from there, run the loop again for "
        "the remaining epochs, without the lines that make them."
    )
