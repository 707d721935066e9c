"""What a model's `fit`, `evaluate`, `predict`, `train_on_batch` and `test_on_batch` become."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
import threading
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Callable

import tensorflow as tf

from glue_ray_magics.train.core import names
from glue_ray_magics.train.core.links import PeerFailedError
from glue_ray_magics.train.core.messages import Standing
from glue_ray_magics.train.core.rank import GroupChangedError
from glue_ray_magics.train.data import batches
from glue_ray_magics.train.keras import callbacks, inputs
from glue_ray_magics.train.keras.divided.division import Division
from glue_ray_magics.train.keras.divided.losses import is_from_keras
from glue_ray_magics.train.keras.fitting import follower, listeners, orders
from glue_ray_magics.train.keras.fitting.call import SharedCall, random_state
from glue_ray_magics.train.keras.fitting.course import Course
from glue_ray_magics.train.keras.fitting.entry import Entry
from glue_ray_magics.train.keras.fitting.leader import Leader, forget_unused_steps
from glue_ray_magics.train.keras.fitting.orders import Kind
from glue_ray_magics.train.keras.fitting.rows import Rows
from glue_ray_magics.train.keras.fitting.step import method_of, nested, steps_of
from glue_ray_magics.train.keras.fitting.step_function import Epochs, StepFunction
from glue_ray_magics.train.keras.own_loops import OwnLoops
from glue_ray_magics.train.worker import failures, regrouping
from glue_ray_magics.train.worker.fit_report import FitReport
from glue_ray_magics.train.worker.host import Host
from glue_ray_magics.train.worker.plain_state import PlainState, functions_within

KINDS = {
    "fit": Kind.TRAIN,
    "train_on_batch": Kind.TRAIN,
    "evaluate": Kind.TEST,
    "test_on_batch": Kind.TEST,
    "predict": Kind.PREDICT,
}
_ACTIVITIES = {Kind.TRAIN: "training", Kind.TEST: "evaluating", Kind.PREDICT: "predicting"}


@dataclass(frozen=True)
class _View:
    """What each rank tells the others as it enters a call."""

    inputs: dict[Kind, Any]
    steps: set[str]  # the keys of those that it has traced, and on rank 0 still uses
    callbacks: list[str]
    reads_rank: bool  # whether a callback does
    watches_batches: bool
    random_state: int


class Methods:
    """One for each Keras on a worker. The patched methods call `run` for a shared model."""

    def __init__(self, host: Host, division: Division, loops: OwnLoops, keras: Any) -> None:
        self._host = host
        self._division = division
        self._loops = loops
        self._keras = keras
        self._thread = threading.local()
        for kind in Kind:
            name = f"make_{kind.value}_function"
            setattr(keras.Model, name, self._maker(kind, getattr(keras.Model, name)))

    def _driver(self, model: Any) -> Epochs | None:
        epochs: Epochs | None = getattr(self._thread, "epochs", None)
        return epochs if epochs is not None and epochs.leader.call.model is model else None

    @contextlib.contextmanager
    def driving(self, epochs: Epochs | None) -> Iterator[None]:
        """With None, calls inside this are Keras's own, also within a shared one."""
        before, self._thread.epochs = getattr(self._thread, "epochs", None), epochs
        try:
            yield
        finally:
            self._thread.epochs = before

    def _maker(self, kind: Kind, stock: Callable[..., Any]) -> Callable[..., Any]:
        name = f"{kind.value}_function"

        @functools.wraps(stock)
        def make(model: Any, *args: Any, **kwargs: Any) -> Any:
            stock(model, *args, **kwargs)
            made = getattr(model, name)
            if self._driver(model) is not None and not isinstance(made, StepFunction):
                made = StepFunction(kind, made, functools.partial(self._driver, model))
                vars(model)[name] = made
            return made

        return make

    def run(self, stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        host, entry = self._host, Entry(self._host, stock.__name__)
        with self._sharing(KINDS[stock.__name__]) as in_loop:
            while True:
                try:
                    return self._attempt(entry, in_loop, stock, model, args, kwargs)
                except regrouping.StartAgain:
                    pass
                except GroupChangedError:
                    with contextlib.suppress(regrouping.StartAgain):
                        regrouping.regroup(host, can_stay=False)
                finally:
                    regrouping.dismiss_guests(host)
                entry.go_back()

    @contextlib.contextmanager
    def _sharing(self, kind: Kind) -> Iterator[bool]:
        """Yields whether the call is made inside a loop over `shard(...)`."""
        in_loop, division = self._division.counts is not None, self._division
        sharing = self._host.rank.sharing_a_call(_ACTIVITIES[kind])
        with sharing, division.of(None), division.running(None):
            yield in_loop

    def visit(self, model: Any) -> None:
        """A guest's part in a fit that the members have begun."""
        if not isinstance(model, self._keras.Model):
            return
        rows = Rows(self._host, Kind.TRAIN, {}, self._keras.backend.floatx())
        call = SharedCall(self._host, self._division, self._loops, self._keras, model, rows)
        with self._sharing(Kind.TRAIN), contextlib.suppress(regrouping.StartAgain):
            regrouping.regroup(self._host, can_stay=True)
            follower.follow(call, self._keras.callbacks.CallbackList([], model=model))

    def _attempt(
        self,
        entry: Entry,
        in_loop: bool,
        stock: Callable[..., Any],
        model: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        host, method = self._host, stock.__name__
        host.rank.standing = Standing.NEEDS_ALL if in_loop else Standing.ENTERING
        bound = inspect.signature(stock).bind(model, *args, **kwargs)
        arguments = dict(list(bound.arguments.items())[1:])
        arguments.update(arguments.pop("kwargs", {}))
        kind = KINDS[method]
        rows = Rows(host, kind, arguments, self._keras.backend.floatx())
        rows.takes_only_rows = is_from_keras(method_of(model, kind))
        call = SharedCall(host, self._division, self._loops, self._keras, model, rows)
        given = callbacks.checked(arguments.get("callbacks"), self._keras)
        with contextlib.ExitStack() as stack:
            views = self._meet(method, self._view(call, given))
            call.shares_random_state = len({view.random_state for view in views}) == 1
            differing = {
                each
                for each, summary in views[0].inputs.items()
                if any(view.inputs.get(each) != summary for view in views)
            }
            if in_loop and method.endswith("_on_batch"):
                differing.add(kind)
            elif differing:
                inputs.mention_own_rows(host.rank, method, arguments.get("x"))
            entry.begin(call, has_own_rows=bool(differing))
            inputs_given = arguments.copy()
            # An `evaluate` of the user's own would be handed the rows' numbers.
            shares_arrays = is_from_keras(type(model).evaluate)
            stack.enter_context(rows.opened(method, differing, shares_arrays))
            if kind is Kind.PREDICT and kind in rows.feeds and rows.feeds[kind].is_own:
                return _predict_own_rows(call)
            forget_unused_steps(model, views[0].steps)
            on_each = [
                callback
                for callback in given
                if self._reads_rank(callback) or type(callback).__name__ not in views[0].callbacks
            ]
            # Positions are kept, so that each rank's objects are matched with rank 0's.
            roots = [*rows.stateful, *(None if each in on_each else each for each in given)]
            if any(view.callbacks != views[0].callbacks for view in views):
                roots = rows.stateful
            workspace = host.workspace
            state = PlainState(roots, workspace.namespace, workspace.packer.reserved)
            entry.note_state(rows.stateful, given)
            if not host.rank.is_chief:
                return self._follow(call, method, arguments, given, on_each, state)
            try:
                return self._lead(call, stock, arguments, given, views, state, entry, inputs_given)
            except regrouping.StartAgain:
                raise
            except BaseException as error:
                cause = self._settle(error)
                raise cause from cause.__cause__

    def _meet(self, method: str, view: _View) -> list[_View]:
        links = self._host.links
        self._host.rank.check_group()
        try:
            links.connect()
            return links.gather_all(method, view)
        except PeerFailedError:
            regrouping.await_news(self._host)
            raise

    def _settle(self, error: BaseException) -> BaseException:
        is_own = not failures.concerns_peers(self._host, error)
        try:
            return failures.settle(self._host, error)[0]
        except GroupChangedError:
            if is_own:  # The user's code has raised, and a loss is no reason to try it again.
                return error
            raise

    def _reads_rank(self, callback: Any) -> bool:
        functions = functions_within(callback, self._host.workspace.namespace)
        reads = any("rank" in names.usage_of(each.__code__).reads for each in functions)
        return reads or "rank" in vars(callback)

    def _view(self, call: SharedCall, given: list[Any]) -> _View:
        steps = set(steps_of(call.model))
        if self._host.rank.is_chief:
            functions = [vars(call.model).get(f"{kind.value}_function") for kind in Kind]
            plans = [each.plan for each in functions if isinstance(each, StepFunction)]
            steps = {traced.key for plan in plans for traced in plan.traced}
        return _View(
            call.rows.summary(),
            steps,
            [type(callback).__name__ for callback in given],
            any(map(self._reads_rank, given)),
            any(callbacks.watches_batches(callback, self._keras) for callback in given),
            zlib.crc32(pickle.dumps(random_state())),
        )

    def _lead(
        self,
        call: SharedCall,
        stock: Callable[..., Any],
        arguments: dict[str, Any],
        given: list[Any],
        views: list[_View],
        state: PlainState,
        entry: Entry,
        inputs_given: dict[str, Any],
    ) -> Any:
        host, model, method = self._host, call.model, stock.__name__
        known = set.intersection(*(view.steps for view in views))
        cell = self._loops.cell
        leader = Leader(call, known, checks=cell is None or cell.checks)
        watches_batches = any(view.watches_batches for view in views)
        report, course = FitReport(host, model), None
        destinations = callbacks.Destinations(host.files, given)
        if method == "fit" and host.rank.recovery.takes_points:
            course = Course(leader, report, entry, destinations, given, inputs_given)
        epochs = Epochs(leader, watches_batches, course)
        verbose = arguments.get("verbose", "auto")
        relays = any(v.reads_rank or set(v.callbacks) - set(views[0].callbacks) for v in views[1:])
        with destinations, self.driving(epochs), course or contextlib.nullcontext():
            if not method.endswith("_on_batch"):
                first = listeners.first(epochs, report, verbose, arguments.get("initial_epoch", 0))
                last = listeners.last(epochs, destinations, bool(relays), watches_batches)
                arguments.update(verbose=0, callbacks=[first, *given, last])
            result = stock(model, **arguments)
        epochs.count_steps()
        epochs.release_iterators()
        if given or method == "fit":
            leader.touch()
        leader.surviving(leader.finish)
        sent = result
        if method == "fit":
            reached = 0 if epochs.progress is None else epochs.progress.epoch + 1
            report.end(stopped_early=0 < reached < arguments.get("epochs", 1))
            sent = {name: getattr(result, name, None) for name in ("history", "epoch", "params")}
        elif method == "evaluate" and verbose != 0:
            logs = inputs.numbers(model.get_metrics_result() or {})
            print(" - ".join(f"{name}: {value:.4f}" for name, value in logs.items()))
        stopped = bool(getattr(model, "stop_training", False))
        end = orders.End(sent, stopped, call.settings(), call.random_state(), state.changes())
        leader.surviving(lambda: leader.order(end))
        return result

    def _follow(
        self,
        call: SharedCall,
        method: str,
        arguments: dict[str, Any],
        given: list[Any],
        on_each: list[Any],
        state: PlainState,
    ) -> Any:
        model = call.model
        for callback in given:
            if is_from_keras(type(callback).set_model) and not callbacks.writes_files(callback):
                callback.set_model(model)
        params = {"epochs": arguments.get("epochs", 1), "steps": None, "verbose": 0}
        on_each = [callback for callback in on_each if not callbacks.writes_files(callback)]
        hooks = self._keras.callbacks.CallbackList(on_each, model=model, **params)
        if method == "fit":
            model.stop_training = False
        end = follower.follow(call, hooks)
        call.take_settings(end.settings)
        call.take_random_state(end.random_state)
        state.take(end.plain_state)
        if method != "fit":
            return end.result
        model.history, model.stop_training = self._keras.callbacks.History(), end.stop_training
        model.history.set_model(model)
        vars(model.history).update(end.result)
        return model.history


def _predict_own_rows(call: SharedCall) -> Any:
    """Each rank gets the predictions for its own rows, so there is nothing to share."""
    rows, outputs = call.rows, []
    batch = rows.advance(Kind.PREDICT, starts_epoch=True)
    while batch is not None:
        specs = map(inputs.spec_of, batch.layouts or ())
        data = nested(batch.nesting, list(map(inputs.as_tensor, rows.part, specs)))
        x = data[0] if isinstance(data, tuple) else data
        outputs.append(call.model.predict_on_batch(x))
        batch = rows.advance(Kind.PREDICT, starts_epoch=False)
    return tf.nest.map_structure(lambda *parts: batches.join(parts), *outputs)
