"""A run's trials as one table, which is updated in place."""

from __future__ import annotations

import html
import numbers
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from IPython.display import display
from ray.tune import ProgressReporter
from ray.tune.result import AUTO_RESULT_KEYS

if TYPE_CHECKING:
    from ray.tune.experiment import Trial

_SECONDS_BETWEEN_UPDATES = 1.0
_MOST_ROWS = 30
_MOST_METRICS = 6
_MOST_ERRORS = 3
_WIDEST_CELL = 40
_BOOKKEEPING = {*AUTO_RESULT_KEYS, "done", "should_checkpoint", "checkpoint_dir_name"}
_STATUS_ORDER = {"RUNNING": 0, "ERROR": 1, "TERMINATED": 2}


class TrialTable(ProgressReporter):  # type: ignore[misc]
    """Tune calls it in place of its own reporter, which would clear the cell's output."""

    def __init__(self, *, show_errors: bool = True) -> None:
        self._show_errors = show_errors
        self._metric: str | None = None
        self._mode: str | None = None
        self._handle: Any = None
        self._shown: dict[str, str] = {}
        self._next_update = 0.0

    def setup(self, metric: str | None = None, mode: str | None = None, **_: object) -> None:
        self._metric, self._mode = metric, mode

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        return bool(trials) and (done or time.monotonic() >= self._next_update)

    def report(self, trials: list[Trial], done: bool, *sys_info: str) -> None:
        self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        bundle = self.render(trials)
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        elif bundle != self._shown:
            self._handle.update(bundle, raw=True)
        self._shown = bundle

    def render(self, trials: list[Trial]) -> dict[str, str]:
        best = self._best(trials)
        rows = self._rows(_most_telling(trials, best))
        caption = "" if len(trials) == 1 else self._caption(trials, best, len(rows) - 1)
        errors = _errors(trials) if self._show_errors else []
        return {
            "text/plain": _text(caption, rows, errors),
            "text/html": _html(caption, rows, errors),
        }

    def _best(self, trials: list[Trial]) -> Trial | None:
        scores = {trial: trial.last_result.get(self._metric) for trial in trials}
        # NaN is the one number that differs from itself.
        scored = [t for t, score in scores.items() if _is_number(score) and score == score]
        if not scored or self._mode is None:
            return None
        return (min if self._mode == "min" else max)(scored, key=scores.__getitem__)

    def _caption(self, trials: list[Trial], best: Trial | None, shown: int) -> str:
        counts = Counter(trial.status.lower() for trial in trials)
        caption = f"{len(trials)} trials: " + ", ".join(f"{n} {s}" for s, n in counts.items())
        if best is not None:
            caption += f". Best {self._metric}: {_cell(best.last_result[self._metric])} ({best})"
        return caption + (f". {shown} shown" if shown < len(trials) else "")

    def _rows(self, trials: list[Trial]) -> list[list[str]]:
        parameters = list(dict.fromkeys(name for t in trials for name in t.evaluated_params))
        reported = [
            name
            for trial in trials
            for name, value in trial.last_result.items()
            if name not in _BOOKKEEPING and (_is_number(value) or name == self._metric)
        ]
        metrics = sorted(dict.fromkeys(reported), key=lambda name: name != self._metric)
        metrics = metrics[:_MOST_METRICS]
        short = [name.removeprefix("train_loop_config/") for name in parameters]
        rows = [["trial", "status", *short, "iteration", "seconds", *map(str, metrics)]]
        for trial in trials:
            result = trial.last_result
            seconds = result.get("time_total_s")
            values = [
                str(trial),
                trial.status.lower(),
                *(trial.evaluated_params.get(name) for name in parameters),
                result.get("training_iteration"),
                None if seconds is None else f"{seconds:.1f}",
                *(result.get(name) for name in metrics),
            ]
            rows.append([_cell(value) for value in values])
        return rows


def _most_telling(trials: list[Trial], best: Trial | None) -> list[Trial]:
    ranked = sorted(trials, key=lambda t: (t is not best, _STATUS_ORDER.get(t.status, 3)))
    kept = set(ranked[:_MOST_ROWS])
    return [trial for trial in trials if trial in kept]


def _errors(trials: list[Trial]) -> list[str]:
    failed = [trial for trial in trials if trial.status == "ERROR"]
    errors = [
        f"{trial} failed:\n{trial.get_pickled_error() or trial.get_error()}".rstrip()
        for trial in failed[:_MOST_ERRORS]
    ]
    if len(failed) > _MOST_ERRORS:
        errors.append(f"{len(failed) - _MOST_ERRORS} more failed; each result has its `error`.")
    return errors


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    is_fraction = _is_number(value) and not isinstance(value, numbers.Integral)
    text = f"{float(value):.6g}" if is_fraction else " ".join(str(value).split())
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 1] + "…"


def _text(caption: str, rows: list[list[str]], errors: list[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(filter(None, [caption, *lines, *errors]))


def _html(caption: str, rows: list[list[str]], errors: list[str]) -> str:
    def tagged(tag: str, texts: list[str]) -> str:
        return "".join(
            f"<{tag}>{html.escape(text)}</{tag}>" for text in texts if tag != "p" or text
        )

    body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows[1:])
    head = f"<thead><tr>{tagged('th', rows[0])}</tr></thead>"
    return (
        f"{tagged('p', [caption])}<table>{head}<tbody>{body}</tbody></table>{tagged('pre', errors)}"
    )
