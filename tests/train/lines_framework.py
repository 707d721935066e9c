"""All that it takes to run `lines.py` on a group."""

import contextlib
import contextvars

from glue_ray_magics.train.core.framework import Framework, Member, Reducer
from glue_ray_magics.train.core.messages import FitStarted, Progress
from glue_ray_magics.train.worker.fit_report import FitReport

LIBRARY = "tests.train.lines"
_arrival = contextvars.ContextVar("arrival")


def is_line(value):
    return type(value).__module__ == LIBRARY


class LinesFramework(Framework):
    name = "lines"
    modules = (LIBRARY,)
    names = ("lines_started",)

    def join(self, host):
        return LinesMember(host)

    def reducer(self, registry):
        return LinesReducer(registry)

    def value_of(self, variable):
        return variable.weights.copy() if is_line(variable) else None

    @contextlib.contextmanager
    def unpacking(self, values, registry, in_place):
        _arrival.set((values, registry, in_place))
        yield


class LinesReducer(Reducer):
    def __init__(self, registry):
        super().__init__()
        self._registry = registry

    def reduce(self, obj):
        if not is_line(obj):
            return NotImplemented
        token = self._registry.token_of(obj)
        self.variables[token], self.met_state = obj, True
        return rebuild, (type(obj), token)


def rebuild(cls, token):
    values, registry, in_place = _arrival.get()
    line = (in_place and registry.find(token)) or cls(0)
    line.weights = values[token].copy()
    registry.remember(token, line)
    return line


class LinesMember(Member):
    def __init__(self, host):
        self._host = host

    def names(self):
        return {"lines_started": True}

    def imported(self, module):
        module.Line.fit = lambda *args, **kwargs: self._fit(*args, **kwargs)

    def _fit(self, line, x, y, epochs, each_epoch=lambda epoch: None):
        rank, report = self._host.rank, FitReport(self._host, line)
        mine = slice(rank.index, None, rank.size)
        report.start(FitStarted("line", 0, epochs, 1, visible=False), has_weights=True)
        for epoch in range(epochs):
            each_epoch(epoch)
            gradients = rank.exchange("a step", line.gradient(x[mine], y[mine]))
            line.weights -= 0.1 * sum(gradients) / len(x)
            report.epoch_ended(Progress(epoch, 1, len(x), 1.0, {}))
            rank.exchange("the end of an epoch")
        report.end(stopped_early=False)
