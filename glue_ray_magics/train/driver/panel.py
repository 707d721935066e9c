"""The state of one fit, as text and as HTML that needs no script or extension."""

from __future__ import annotations

import base64
import math
from dataclasses import dataclass, field
from html import escape

from glue_ray_magics.train.core.messages import FitStarted, Progress
from glue_ray_magics.train.driver.pace import Pace

_WIDTH, _HEIGHT, _LEFT, _TOP = 260, 130, 52, 22
_COLOURS = {"training": "#2f7ed8", "validation": "#e8710a"}
_MOST_POINTS = 200
# A shorter fit has no time worth saving.
_ADVICE_SECONDS = 3.0
_ADVICE = {
    "input": "Input takes most of the time. Try prefetch() or cache(), cheaper stages, or data "
    "that every worker can read for itself.",
    "exchange": "Exchanges, and waiting for the slowest worker, take most of the time. Try a "
    "larger batch_size, or fewer workers.",
}


@dataclass
class Panel:
    """One fit so far. The supervisor updates it, and the screen draws it."""

    fit: FitStarted
    epochs: list[Progress] = field(default_factory=list)
    current: Progress | None = None
    workers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outcome: str | None = None  # None while it runs
    pace: Pace = field(default_factory=Pace)

    def advance(self, progress: Progress | None) -> None:
        if progress is not None:
            self.current = progress
            self.pace.advance(progress)

    def end_epoch(self, progress: Progress, now: float) -> None:
        while self.epochs and self.epochs[-1].epoch >= progress.epoch:
            self.epochs.pop()
        self.epochs.append(progress)
        self.pace.end_epoch(progress, now)

    @property
    def _latest(self) -> Progress | None:
        finished = self.epochs[-1] if self.epochs else None
        if self.current and (finished is None or self.current.epoch > finished.epoch):
            return self.current
        return finished

    @property
    def _steps(self) -> int | None:
        return self.fit.steps or (self.epochs[-1].step if self.epochs else None)

    def _measured(self) -> Progress | None:
        """The latest stretch of training that is long enough to take a speed from."""
        return next((p for p in (self._latest, *self.epochs[-1:]) if p and p.seconds), None)

    def _steps_left(self) -> int | None:
        latest = self._latest
        if latest is None or not self._steps:
            return None
        epochs = self.fit.epochs or latest.epoch + 1
        return max(0, (epochs - latest.epoch) * self._steps - latest.step)

    def _seconds_left(self) -> float | None:
        steps = self._steps_left()
        finished = self.epochs[-1].epoch + 1 if self.epochs else self.fit.first_epoch
        epoch_ends = max(0, self.fit.epochs - finished)
        return None if steps is None else self.pace.seconds_for(steps, epoch_ends)

    def _headline(self) -> list[str]:
        latest, measured = self._latest, self._measured()
        epoch, epochs = (latest.epoch if latest else self.fit.first_epoch) + 1, self.fit.epochs
        is_open_ended = self.fit.is_loop and not epochs
        step = f"step {latest.step if latest else 0}" + (f"/{self._steps}" if self._steps else "")
        parts = [
            f"Epoch {epoch}" if is_open_ended else f"Epoch {min(epoch, epochs)}/{epochs}",
            step,
        ]
        if measured:
            parts.append(f"{measured.samples / measured.seconds:,.0f} samples/s")
        if self.outcome:
            parts.append(self.outcome)
        elif (seconds := self._seconds_left()) is not None:
            parts.append(f"{_duration(seconds)} left{' in it' * is_open_ended}")
        return parts

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _time_spent(self) -> list[str]:
        """How rank 0's time in steps divides, and what to try if it is not mostly computing."""
        latest = self._latest
        stretches = [p for p in self.epochs if p is not latest] + [latest] if latest else []
        total = sum(p.divided_seconds for p in stretches)
        if not total:
            return []
        reading = sum(p.input_seconds for p in stretches) / total
        exchanging = sum(p.exchange_seconds for p in stretches) / total
        computing = max(0.0, 1 - reading - exchanging)
        shares = {"input": reading, "compute": computing, "exchange": exchanging}
        line = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        advice = [_ADVICE[name] for name in _ADVICE if shares[name] > 0.5]
        return [f"Time: {line}", *(advice if total >= _ADVICE_SECONDS else ())]

    @property
    def _remarks(self) -> list[str]:
        return [*self._time_spent(), *self.notes]

    @property
    def advice(self) -> list[str]:
        return self._time_spent()[1:]

    def _logs(self) -> dict[str, float]:
        finished = self.epochs[-1].logs if self.epochs else {}
        return {**finished, **(self._latest.logs if self._latest else {})}

    def line(self) -> str:
        values = [f"{name}: {value:.4g}" for name, value in self._logs().items()]
        return " - ".join([*self._headline(), *values])

    def text(self) -> str:
        curves = [
            f"{name} by epoch: {_sparkline([value for _, value in self._series(name)])}"
            for name in self._logs()
            if len(self._series(name)) > 1
        ]
        workers = [f"rank {index}: {state}" for index, state in enumerate(self.workers)]
        return "\n".join([self.line(), *curves, *workers, *self._remarks])

    def html(self) -> str:
        total = (self.fit.epochs - self.fit.first_epoch) * (self._steps or 0)
        left = self._steps_left()
        done = 100 * (1 - left / total) if total > 0 and left is not None else 0
        values = " &nbsp; ".join(f"{escape(n)} <b>{v:.4g}</b>" for n, v in self._logs().items())
        names = dict.fromkeys(name.removeprefix("val_") for name in self._logs())
        workers = "".join(
            f"<div>rank {index}: {escape(state)}</div>" for index, state in enumerate(self.workers)
        )
        workers += "".join(f"<div>{escape(note)}</div>" for note in self._remarks)
        return (
            '<div style="max-width:820px;line-height:1.6">'
            f"<div><b>{escape(self.fit.model)}</b> &nbsp; {escape(' · '.join(self._headline()))}"
            '</div><div style="height:6px;background-color:#8884">'
            f'<div style="height:6px;width:{done:.1f}%;background-color:{_COLOURS["training"]}">'
            f"</div></div><div>{values}</div><div>{''.join(map(self._chart, names))}</div>"
            f'<div style="font-size:85%;opacity:0.75">{workers}</div></div>'
        )

    def _series(self, name: str) -> list[tuple[float, float]]:
        points = [(p.epoch + 1.0, p.logs.get(name, math.nan)) for p in self.epochs]
        points = [point for point in points if math.isfinite(point[1])]
        return points[:: -math.ceil(len(points) / _MOST_POINTS) or -1][::-1]

    def _chart(self, name: str) -> str:
        lines = {"training": self._series(name), "validation": self._series(f"val_{name}")}
        values = [value for points in lines.values() for _, value in points]
        if not values:
            return ""
        low, high = min(values), max(values)
        first, last = self.fit.first_epoch + 1, self.epochs[-1].epoch + 1
        bottom, right = _HEIGHT - 18, _WIDTH - 10
        shapes = [
            f'<path d="M{_LEFT} {_TOP}V{bottom}H{right}" fill="none" stroke="#888"/>',
            f'<text x="{_LEFT}" y="12" fill="{_COLOURS["training"]}">{escape(name)}</text>',
            f'<text x="{_LEFT}" y="{_HEIGHT - 4}">epoch {first}</text><g text-anchor="end">',
            f'<text x="{right}" y="{_HEIGHT - 4}">{last}</text>',
            f'<text x="{_LEFT - 4}" y="{_TOP + 6}">{high:.3g}</text>',
            f'<text x="{_LEFT - 4}" y="{bottom}">{low:.3g}</text></g>',
        ]
        if lines["validation"]:
            colour = _COLOURS["validation"]
            shapes.append(f'<text x="{right}" y="12" text-anchor="end" fill="{colour}">val</text>')
        for kind, points in lines.items():
            path = [
                f"{_LEFT + (right - _LEFT) * _share(epoch, first, last):.1f} "
                f"{bottom - (bottom - _TOP) * _share(value, low, high):.1f}"
                for epoch, value in points
            ]
            if path:
                shapes.append(
                    f'<path d="M{path[0]}L{"L".join(path)}" fill="none" stroke="{_COLOURS[kind]}" '
                    'stroke-width="2.5" stroke-linecap="round" stroke-linejoin="round"/>'
                )
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
            f'font-family="sans-serif" font-size="11" fill="#888">{"".join(shapes)}</svg>'
        )
        # As an image, it survives the cleaning that a notebook gets when it is not trusted.
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
        return f'<img alt="{escape(name)} by epoch" style="display:inline" src="{source}">'


def _share(value: float, low: float, high: float) -> float:
    return (value - low) / (high - low) if high > low else 0.5


def _sparkline(values: list[float]) -> str:
    values = values[:: -math.ceil(len(values) / 40)][::-1]
    return "".join("▁▂▃▄▅▆▇█"[round(7 * _share(v, min(values), max(values)))] for v in values)


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
