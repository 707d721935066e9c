"""Finds, in a pipeline's graph, the `map` stages that are costly and that any rank could run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from glue_ray_magics.train.keras import pipelines

_MAPS = ("MapDataset", "ParallelMapDataset", "ParallelMapDatasetV2")
_BATCHES = ("BatchDataset", "BatchDatasetV2", "ParallelBatchDataset", "PaddedBatchDatasetV2")
# Without one of these, a row takes less time to map than to send.
_COSTLY = re.compile(
    r"PyFunc|^ReadFile$|^Decode(?!Raw|PaddedRaw|CSV|Base64)|Resize|ScaleAndTranslate|FFT"
    r"|ImageProjectiveTransform|Spectrogram|Mfcc|Conv[23]D|DepthwiseConv|Adjust(Hue|Saturation)"
)
# TensorFlow calls these stateful, but they keep nothing from one row for the next.
_HARMLESS = re.compile(
    r"PyFunc|^(ReadFile|Assert|CheckNumerics|If|While|Case|StatefulPartitionedCall)$"
)
_ROWS_AT_ONCE, _FEWEST_ROWS, _MOST_ROWS, _MOST_BATCHES = 32, 8, 128, 8


@dataclass
class Stages:
    """Consecutive `map` stages, of which the last is costly."""

    nodes: list[Any]
    source: Any  # the node that the first one reads
    calls_python: bool
    draws: bool  # whether they draw random numbers, for which there is no seed
    group: int  # how many elements are loaded as one


class PipelineGraph:
    """A pipeline's `GraphDef`, to ask questions of."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.nodes = {node.name: node for node in graph.node}
        self.obstacle: str | None = None  # why a costly stage was left out
        self._functions = {each.signature.name: each for each in graph.library.function}
        (end,) = (node for node in graph.node if node.op == "_Retval")
        while end.op in ("_Retval", "OptionsDataset"):
            end = self.inputs(end)[0]
        self.ends_in_prefetch: bool = end.op == "PrefetchDataset"

    def inputs(self, node: Any) -> list[Any]:
        return [self.nodes[name.lstrip("^").partition(":")[0]] for name in node.input]

    def upstream(self, nodes: Iterable[Any]) -> list[Any]:
        """These nodes and all that they need."""
        found, pending = {}, list(nodes)
        while pending:
            node = pending.pop()
            if node.name not in found:
                found[node.name] = node
                pending += self.inputs(node)
        return list(found.values())

    def _downstream(self, node: Any) -> Iterator[Any]:
        for other in self.graph.node:
            if any(each is node for each in self.inputs(other)):
                yield other
                yield from self._downstream(other)

    def functions(self, nodes: Iterable[Any]) -> list[Any]:
        """Those that the nodes call, however indirectly."""
        found, pending = {}, list(nodes)
        while pending:
            node = pending.pop()
            for name in (node.op, *(each.name for each in pipelines.functions_called(node))):
                if name in self._functions and name not in found:
                    found[name] = self._functions[name]
                    pending += found[name].node_def
        return list(found.values())

    def operations(self, nodes: Iterable[Any]) -> list[Any]:
        inner = (node for function in self.functions(nodes) for node in function.node_def)
        return [node for node in inner if node.op not in self._functions]

    def _calls_python(self, nodes: Iterable[Any]) -> bool:
        return any("PyFunc" in node.op for node in self.operations(nodes))

    def _is_costly(self, node: Any) -> bool:
        return any(_COSTLY.search(each.op) for each in self.operations([node]))

    def shareable(self) -> list[Stages]:
        maps = [node for node in self.graph.node if node.op in _MAPS]
        obstacles = {node.name: self._obstacle(node) for node in maps}
        found: list[Stages] = []
        taken: set[str] = set()
        # From the pipeline's end, so that each run is as long as it can be.
        for node in sorted(maps, key=lambda each: -len(self.upstream([each]))):
            if node.name in taken or not self._is_costly(node):
                continue
            run: list[Any] = []
            while obstacles.get(node.name, "not a map") is None:
                run.insert(0, node)
                node = self.inputs(node)[0]
            obstacle = self._obstacle_around(node, run[-1]) if run else obstacles[node.name]
            if obstacle is None:
                taken.update(each.name for each in run)
                draws = any(map(_is_unseeded_draw, self.operations(run)))
                found.append(Stages(run, node, self._calls_python(run), draws, self._group(run)))
            self.obstacle = obstacle or self.obstacle
        return found

    def _obstacle(self, node: Any) -> str | None:
        if any(each.op != "Const" for each in self.inputs(node)[1:]) or (
            tf.resource.as_datatype_enum in node.attr["Targuments"].list.type
        ):
            return "its map uses a variable or a lookup table"
        taken = specs_of(self.inputs(node)[0])
        if not taken or any(spec.dtype == tf.variant for spec in (*taken, *specs_of(node))):
            return "its map takes or returns something other than dense tensors"
        for each in self.operations([node]):
            is_harmless = _HARMLESS.search(each.op) or _is_unseeded_draw(each)
            if not is_harmless and pipelines.is_stateful(each.op):
                if "seed" in each.attr:
                    return "its map draws seeded random numbers, one row after another"
                return f"its map uses {each.op}"
        return None

    def _obstacle_around(self, source: Any, last: Any) -> str | None:
        """The stages before the run are read ahead of need, and in groups."""
        if self._calls_python(self.upstream([source])):
            return "Python code, such as a generator, comes before its map"
        later = " ".join(node.op for node in self._downstream(last))
        if "Snapshot" in later:
            return "its snapshot is found by the stages that come before it"
        is_forgiving = "IgnoreErrors" in later
        # An error before the run would take the rest of its group with it.
        if is_forgiving and (self.functions(self.upstream([source])) or self._reads_files(source)):
            return "it ignores errors of the stages before its map"
        return None

    def _reads_files(self, source: Any) -> bool:
        return any(re.search("Record|TextLine|CSV|Load", n.op) for n in self.upstream([source]))

    def _group(self, run: list[Any]) -> int:
        calls = max(self.parallel_calls(node) or 1 for node in run)
        calls = pipelines.cores() if calls == 1 and self._is_tuned(run) else calls
        if any(node.op in _BATCHES for node in self.upstream(run[:1])):
            return min(calls, _MOST_BATCHES)
        batch = next((node for node in self._downstream(run[-1]) if node.op in _BATCHES), None)
        rows = _ROWS_AT_ONCE if batch is None else self._number(self.inputs(batch)[1])
        # Parallel calls run dry at the end of each group, so it is several times their number.
        return max(min(rows, _MOST_ROWS), _FEWEST_ROWS, 4 * calls)

    def _is_tuned(self, run: list[Any]) -> bool:
        return any(self.parallel_calls(node) == tf.data.AUTOTUNE for node in run)

    def parallel_calls(self, node: Any) -> int | None:
        return None if node.op == "MapDataset" else self._number(self.inputs(node)[-1])

    def _number(self, constant: Any) -> int:
        return int(tf.make_ndarray(constant.attr["value"].tensor))


def _is_unseeded_draw(node: Any) -> bool:
    has_seeds = "seed" in node.attr and "seed2" in node.attr
    return has_seeds and not node.attr["seed"].i and not node.attr["seed2"].i


def specs_of(node: Any) -> list[Any]:
    """Of the tensors in each element of a dataset's node; none if it does not say."""
    if "output_shapes" not in node.attr:
        return []
    types = node.attr["Toutput_types" if "Toutput_types" in node.attr else "output_types"]
    shapes = node.attr["output_shapes"].list.shape
    return [
        tf.TensorSpec(tf.TensorShape(shape), tf.as_dtype(dtype))
        for shape, dtype in zip(shapes, types.list.type)
    ]
