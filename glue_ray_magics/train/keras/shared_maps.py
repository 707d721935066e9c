"""Lets every rank run the costly `map` stages of rank 0's `tf.data` pipeline.

Rank 0 runs all else: the sources, shuffles, filters, caches and batching. So the rows and their
order are one process's. In its graph, a run of costly stages is replaced by this:

    group the rows -> tell the reader -> prefetch -> for each group, either another rank's results,
                                                     or the same stages on this rank
"""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from glue_ray_magics.train.data.loading import Opener
from glue_ray_magics.train.data.shared_reader import SharedReader
from glue_ray_magics.train.keras import pipelines
from glue_ray_magics.train.keras.map_stages import PipelineGraph, Stages, specs_of

# Makes the reader for the Python functions of some stages, by their tokens in the graph.
NewReader = Callable[[dict[bytes, Any], Opener], SharedReader]
_THEIRS, _OURS, _OURS_AND_SHOWN = range(3)


@dataclass(frozen=True)
class _Stage:
    """One `map`, as a graph from placeholders to the node "result"."""

    graph: bytes
    outputs: list[Any]
    parallel_calls: int | None

    def __call__(self, *element: Any) -> tuple[Any, ...]:
        results = tf.graph_util.import_graph_def(
            tf.compat.v1.GraphDef.FromString(self.graph),
            {f"argument_{n}:0": tensor for n, tensor in enumerate(element)},
            [f"result:{n}" for n in range(len(self.outputs))],
        )
        return _shaped(results, self.outputs)


@dataclass(frozen=True)
class _Work:
    """A run of stages, in a form that can be sent."""

    inputs: list[Any]
    stages: list[_Stage]

    @property
    def outputs(self) -> list[Any]:
        return self.stages[-1].outputs

    @contextlib.contextmanager
    def calling(self, callables: dict[bytes, Any]) -> Iterator[_Work]:
        """A copy to build a pipeline with, in this process."""
        with contextlib.ExitStack() as stack:
            stages = []
            for stage in self.stages:
                graph = tf.compat.v1.GraphDef.FromString(stage.graph)
                stack.enter_context(pipelines.adopted(graph, callables))
                stages.append(replace(stage, graph=graph.SerializeToString()))
            yield _Work(self.inputs, stages)

    def on(self, group: Any) -> Any:
        """The pipeline of the results for a group of rows."""
        dataset = _unpacked(tf.data.Dataset.from_tensor_slices(tuple(group)), self.inputs)
        for stage in self.stages:
            dataset = dataset.map(_plain(stage.__call__), stage.parallel_calls)
        return dataset


def _plain(function: Callable[..., Any]) -> Any:
    """AutoGraph has nothing to convert in our functions, and takes long to find that out."""
    return tf.autograph.experimental.do_not_convert(lambda *tensors: function(*tensors))


def _shaped(tensors: Any, specs: list[Any]) -> tuple[Any, ...]:
    for tensor, spec in zip(tensors, specs):
        tensor.set_shape(spec.shape)
    return tuple(tensors)


def _varies(spec: Any) -> bool:
    return not spec.shape.is_fully_defined()


def _pack(specs: list[Any], *element: Any) -> tuple[Any, ...]:
    """Tensors whose shapes vary become strings, so that any rows can be stacked."""
    return tuple(tf.io.serialize_tensor(t) if _varies(s) else t for t, s in zip(element, specs))


def _packed(dataset: Any, specs: list[Any]) -> Any:
    is_needed = any(map(_varies, specs))
    return dataset.map(_plain(functools.partial(_pack, specs))) if is_needed else dataset


def _unpacked(dataset: Any, specs: list[Any]) -> Any:
    def unpack(*element: Any) -> tuple[Any, ...]:
        pairs = zip(element, specs)
        return _shaped(
            [tf.io.parse_tensor(t, s.dtype) if _varies(s) else t for t, s in pairs], specs
        )

    return dataset.map(_plain(unpack)) if any(map(_varies, specs)) else dataset


def _stacked(specs: list[Any]) -> list[Any]:
    """Of a group of packed rows."""
    return [
        tf.TensorSpec([None], tf.string) if _varies(s) else tf.TensorSpec([None, *s.shape], s.dtype)
        for s in specs
    ]


def _with_threads(dataset: Any, work: list[_Work]) -> Any:
    """A step that waits for other ranks must not hold up loading, nor loading a step."""
    if dataset.options().threading.private_threadpool_size:
        return dataset
    calls = [stage.parallel_calls or 1 for each in work for stage in each.stages]
    options = tf.data.Options()
    options.threading.private_threadpool_size = max(pipelines.cores(), *calls) + 2 * len(work)
    return dataset.with_options(options)


def _open(work: _Work, callables: dict[bytes, Any]) -> Callable[[Any], Any]:
    """On a rank that loads for rank 0: the function from a group of rows to their results."""
    waiting: list[Any] = []
    specs = _stacked(work.inputs)

    def load_next(_: Any) -> Any:
        group = tf.numpy_function(waiting.pop, [], [spec.dtype for spec in specs])
        group = _shaped(tf.nest.flatten(group), specs)
        return _packed(local.on(group), work.outputs).batch(tf.shape(group[0], tf.int64)[0])

    options = tf.data.Options()
    options.autotune.enabled = False  # Nothing may be read before it is asked for.
    options.experimental_optimization.apply_default_optimizations = False
    with tf.device("/CPU:0"), work.calling(callables) as local:
        endless = tf.data.Dataset.range(2**62).flat_map(_plain(load_next))
        dataset = _with_threads(endless, [work]).with_options(options)
    iterators: list[Any] = []

    def load(group: Any) -> Any:
        waiting[:] = [list(group)]
        iterator = iterators.pop() if iterators else iter(dataset)
        results = tuple(tensor.numpy() for tensor in next(iterator))
        iterators.append(iterator)  # After an error it would go on in the middle of a group.
        return results

    return load


class _Splice:
    """What stands in rank 0's pipeline for one run of stages."""

    def __init__(self, work: _Work, group: int, reader: SharedReader) -> None:
        self._work = work
        self._group = group
        self._reader = reader
        self._results = _stacked(work.outputs)
        self._shown: dict[int, list[Any]] = {}

    def after(self, source: Any) -> Any:
        groups = _packed(source, self._work.inputs).batch(self._group).enumerate()
        expected = groups.map(_plain(self._expect)).prefetch(self._reader.ahead)
        return expected.flat_map(_plain(self._results_of))

    def _expect(self, position: Any, group: Any) -> Any:
        def expect(*arrays: Any) -> Any:
            return np.int64(self._reader.expect(tuple(map(np.array, arrays))))

        return position, tf.numpy_function(expect, list(group), tf.int64), group

    def _take(self, position: Any, ticket: Any) -> list[Any]:
        found = self._reader.take(int(ticket), starts_pass=position == 0)
        if found is not None:
            return [np.int32(_THEIRS), *found[0]]
        way = _OURS_AND_SHOWN if self._reader.wants(int(ticket)) else _OURS
        nothing = [np.empty((0, *s.shape[1:]), s.dtype.as_numpy_dtype) for s in self._results]
        return [np.int32(way), *nothing]

    def _show(self, ticket: Any, count: Any, *row: Any) -> Any:
        rows = self._shown.get(int(ticket), [])
        rows.append([np.array(a, s.dtype.as_numpy_dtype) for a, s in zip(row, self._results)])
        self._shown = {int(ticket): rows} if len(rows) < count else {}
        if len(rows) == count:
            with contextlib.suppress(ValueError):  # The rows lack the shape that was declared.
                self._reader.loaded(int(ticket), tuple(map(np.stack, zip(*rows))))
        return ticket

    def _results_of(self, position: Any, ticket: Any, group: Any) -> Any:
        work, types = self._work, [tf.int32, *(spec.dtype for spec in self._results)]
        way, *theirs = tf.numpy_function(self._take, [position, ticket], types)
        way.set_shape(())
        theirs = list(_shaped(theirs, self._results))
        count, ours = tf.shape(group[0])[0], work.on(group)

        def show(*row: Any) -> Any:
            arguments = [ticket, count, *_pack(work.outputs, *row)]
            with tf.control_dependencies([tf.numpy_function(self._show, arguments, tf.int64)]):
                return tuple(map(tf.identity, row))

        ways = {
            _THEIRS: _unpacked(tf.data.Dataset.from_tensor_slices(tuple(theirs)), work.outputs),
            _OURS: ours,
            _OURS_AND_SHOWN: ours.map(_plain(show)),
        }
        variants = [tf.data.experimental.to_variant(ways[each]) for each in sorted(ways)]
        chosen = tf.switch_case(way, [lambda each=each: tf.identity(each) for each in variants])
        return tf.data.experimental.from_variant(chosen, tuple(work.outputs))


def _work_of(pipeline: PipelineGraph, stages: Stages) -> _Work:
    made = []
    for node in stages.nodes:
        source, *others = pipeline.inputs(node)
        captured = others[: len(node.attr["Targuments"].list.type)]
        graph = tf.compat.v1.GraphDef(versions=pipeline.graph.versions)
        graph.library.function.extend(pipeline.functions([node]))
        graph.node.extend({each.name: each for each in captured}.values())
        call = tf.compat.v1.NodeDef(name="result", op="StatefulPartitionedCall")
        for n, spec in enumerate(specs_of(source)):
            argument = graph.node.add(name=f"argument_{n}", op="Placeholder")
            argument.attr["dtype"].type = spec.dtype.as_datatype_enum
            call.input.append(argument.name)
            call.attr["Tin"].list.type.append(spec.dtype.as_datatype_enum)
        call.input.extend(each.name for each in captured)
        call.attr["Tin"].list.type.extend(node.attr["Targuments"].list.type)
        call.attr["Tout"].CopyFrom(node.attr["output_types"])
        call.attr["f"].CopyFrom(node.attr["f"])
        graph.node.append(call)
        calls = pipeline.parallel_calls(node)
        made.append(_Stage(graph.SerializeToString(), specs_of(node), calls))
    return _Work(specs_of(stages.source), made)


def _stand_in(specs: list[Any]) -> Any:
    """A pipeline with these elements, to build on. It is never run."""

    def make(_: Any) -> Any:
        tensors = tf.numpy_function(list, [], [spec.dtype for spec in specs])
        return _shaped(tf.nest.flatten(tensors), specs)

    return tf.data.Dataset.range(1).map(_plain(make), name="stand_in")


def _put_in(graph: Any, stages: Stages, splice: Any) -> None:
    """Make the graph read `splice`, a pipeline on a stand-in, where it read the stages."""
    extra = PipelineGraph(pipelines.graph_of(splice))
    prefix = f"shared_{uuid.uuid4().hex[:8]}/"
    (stand_in,) = (n for n in extra.graph.node if b"stand_in" in _metadata(n))
    (end,) = (node for node in extra.graph.node if node.op == "_Retval")
    left_out = {node.name for node in (end, *extra.upstream([stand_in]))}
    for node in extra.graph.node:
        if node.name not in left_out:
            added = graph.node.add()
            added.CopyFrom(node)
            added.name = prefix + node.name
            added.input[:] = [
                stages.nodes[0].input[0] if name == stand_in.name else prefix + name
                for name in node.input
            ]
    known = {function.signature.name for function in graph.library.function}
    functions = extra.graph.library.function
    graph.library.function.extend(f for f in functions if f.signature.name not in known)
    # Its name stays, for the stages that read it.
    last = stages.nodes[-1]
    last.op, last.input[:] = "Identity", [prefix + end.input[0]]
    last.attr.clear()
    last.attr["T"].type = tf.variant.as_datatype_enum
    last.ClearField("experimental_type")


def _metadata(node: Any) -> bytes:
    return bytes(node.attr["metadata"].s) if "metadata" in node.attr else b""


def shared(dataset: Any, new_reader: NewReader) -> tuple[Any, str | None]:
    """A pipeline with the same elements, and why a costly stage of it is left to rank 0."""
    graph = pipelines.live_graph(dataset)
    if graph is None or isinstance(graph, str):
        return dataset, graph
    pipeline = PipelineGraph(graph)
    runs = pipeline.shareable()
    if not runs:
        return dataset, pipeline.obstacle
    try:
        return _spliced(dataset, pipeline, runs, new_reader), pipeline.obstacle
    except (tf.errors.OpError, TypeError, ValueError) as error:
        return dataset, f"TensorFlow cannot rebuild it ({str(error).splitlines()[0][:200]})"


def _spliced(
    dataset: Any, pipeline: PipelineGraph, runs: list[Stages], new_reader: NewReader
) -> Any:
    graph = pipeline.graph
    works, splices = [_work_of(pipeline, stages) for stages in runs], []
    with tf.device("/CPU:0"):
        for stages, work in zip(runs, works):
            callables = pipelines.callables_of(pipeline.operations(stages.nodes))
            reader = new_reader(callables, functools.partial(_open, work))
            reader.compares = stages.calls_python or not stages.draws
            with work.calling(callables) as local:
                splices.append(_Splice(local, stages.group, reader).after(_stand_in(work.inputs)))
                _put_in(graph, stages, splices[-1])
        result = pipelines.from_graph(graph, dataset.element_spec, owners=[dataset, *splices])
        # Keras treats a pipeline of unknown length differently.
        if (length := int(dataset.cardinality())) != int(result.cardinality()):
            result = result.apply(tf.data.experimental.assert_cardinality(length))
        if dataset.options().autotune.enabled is not False and not pipeline.ends_in_prefetch:
            result = result.prefetch(2)  # as the autotuner would
        return pipelines.untuned(_with_threads(result, works))
