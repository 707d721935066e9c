"""`tf.data` pipelines on their way between the session and the workers.

A pipeline moves as its graph, so its functions are not traced again. Lookup tables are part of
the graph. Variables, Python functions and shuffles travel beside it, and are tied in on arrival.
The private names of TensorFlow that this needs are all here.
"""

from __future__ import annotations

import hashlib
import importlib
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from glue_ray_magics.common.cloud_pickle import UnpicklableError
from glue_ray_magics.train.keras import shuffles
from glue_ray_magics.train.keras.shuffles import Shuffle

# Each process numbers its traced functions from zero, so one that leaves gets this in its name.
_MARK = "_sent_"
_SUFFIX = _MARK + uuid.uuid4().hex[:8]
_CHANGING = ("VarHandleOp", "MutableHashTable", "MutableDenseHashTable", "AnonymousMutable")


@dataclass
class Portable:
    """A pipeline in a form that can be pickled."""

    graph: bytes
    variables: dict[str, Any] = field(default_factory=dict)  # by the node that stands for each
    captures: dict[str, list[Any]] = field(default_factory=dict)  # the same, by function
    callables: dict[bytes, Any] = field(default_factory=dict)  # by their token in the graph
    shuffles: dict[str, Shuffle] = field(default_factory=dict)  # by node
    has_resources: bool = False  # tables or variables
    # Set if the graph holds a copy of something that can change, to tell when it has.
    contents: bytes | None = None


_known: weakref.WeakKeyDictionary[Any, Portable] = weakref.WeakKeyDictionary()
# A pipeline that has come back keeps those alive whose seed generators it uses.
_owners: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def portable(dataset: Any) -> Portable:
    """The same object for as long as the pipeline's graph is the same."""
    known = _known.get(dataset)
    if known is None or known.contents is not None:
        fresh = _take_apart(dataset)
        if known is None or fresh.contents != known.contents:
            _known[dataset] = fresh
    return _known[dataset]


def rebuild(parts: Portable, element_spec: Any) -> Any:
    import tensorflow as tf

    data = parts.graph
    if parts.variables or parts.callables or parts.shuffles:
        graph = tf.compat.v1.GraphDef.FromString(data)
        tokens = {old: _python_functions().insert(call) for old, call in parts.callables.items()}
        for node in _python_calls(graph):
            node.attr["token"].s = tokens[node.attr["token"].s].encode()
        for node in graph.node:
            if node.name in parts.variables:
                handle = _components(parts.variables[node.name])[0].handle
                node.attr["value"].tensor.ParseFromString(tf.io.serialize_tensor(handle).numpy())
            elif node.name in parts.shuffles:
                node.attr["value"].tensor.CopyFrom(parts.shuffles[node.name].handle)
        data = graph.SerializeToString()
    variant = tf.raw_ops.DatasetFromGraph(graph_def=data)
    dataset = tf.data.experimental.from_variant(variant, element_spec)
    _known[dataset] = parts  # TensorFlow does not keep the variables and functions alive.
    _owners[dataset] = [shuffle.owner() for shuffle in parts.shuffles.values()]
    for shuffle in parts.shuffles.values():
        shuffle.note_pipeline(dataset)
    return dataset


def reduce_generator_state(state: Any) -> Any:
    """What `from_generator` keeps holds a lock and open iterators, which stay behind."""
    return type(state), (state._generator,)


def _take_apart(dataset: Any) -> Portable:
    import tensorflow as tf

    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    try:
        data = dataset._as_serialized_graph(
            strip_device_assignment=True, external_state_policy=policy
        ).numpy()
    except tf.errors.OpError as error:
        raise _stuck("TensorFlow cannot serialise") from error
    graph = tf.compat.v1.GraphDef.FromString(data)
    _rename_functions(graph)
    parts = Portable(b"", captures=_captured_variables(dataset))
    parts.has_resources = any("HashTable" in n.op or n.op == "VarHandleOp" for n in graph.node)
    parts.variables = _cut_out_variables(graph, parts.captures)
    parts.shuffles = shuffles.cut_out(graph, dataset)
    for node in _python_calls(graph):
        node.device = ""  # TensorFlow's stripping leaves a `py_function` a malformed one
        token = node.attr["token"].s
        parts.callables[token] = _python_functions().get(token.decode())
        if parts.callables[token] is None:
            raise _stuck("calls Python code which no longer exists")
    if any(node.op.startswith(_CHANGING) for node in graph.node):
        constants = (n.attr["value"].SerializeToString() for n in graph.node if n.op == "Const")
        parts.contents = hashlib.sha1(b"".join(constants), usedforsecurity=False).digest()
    parts.graph = graph.SerializeToString()
    return parts


def _stuck(reason: str) -> UnpicklableError:
    advice = "Build the pipeline inside the cell, or pass the arrays that it is made from."
    return UnpicklableError(f"it is a tf.data pipeline that {reason}", advice)


def _python_functions() -> Any:
    return importlib.import_module("tensorflow.python.ops.script_ops")._py_funcs


def _nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def _python_calls(graph: Any) -> list[Any]:
    return [node for node in _nodes(graph) if "PyFunc" in node.op]


def _functions_called(node: Any) -> Iterator[Any]:
    for value in node.attr.values():
        yield from [value.func] if value.HasField("func") else value.list.func


def _sent_name(name: str) -> str:
    return name if _MARK in name else name + _SUFFIX


def _rename_functions(graph: Any) -> None:
    names = {f.signature.name: _sent_name(f.signature.name) for f in graph.library.function}
    for function in graph.library.function:
        function.signature.name = names[function.signature.name]
    for node in _nodes(graph):
        node.op = names.get(node.op, node.op)
        for called in _functions_called(node):
            called.name = names.get(called.name, called.name)


def _components(variable: Any) -> Any:
    return getattr(variable, "values", (variable,))


def _captured_variables(dataset: Any) -> dict[str, list[Any]]:
    """The variables that each of a pipeline's functions takes, in the order that it does."""
    found, pending = {}, [dataset]
    while pending:
        step = pending.pop()
        pending += step._inputs()
        if step in _known:
            found.update(_known[step].captures)
        for function in (wrapper.function for wrapper in step._functions()):
            owners = {id(part.handle): v for v in function.variables for part in _components(v)}
            taken = [owners[id(each)] for each in function.captured_inputs if id(each) in owners]
            if taken:
                found[_sent_name(function.name.decode())] = taken
    return found


def _cut_out_variables(graph: Any, captures: dict[str, list[Any]]) -> dict[str, Any]:
    """Put blanks where TensorFlow has written copies of these variables, and name the blanks."""
    import tensorflow as tf

    nodes = {node.name: node for node in graph.node}

    def origin(name: str) -> Any:
        node = nodes[name.lstrip("^").partition(":")[0]]
        return origin(node.input[0]) if node.op == "Identity" else node

    blanks: dict[str, Any] = {}
    for node in graph.node:
        takers = [captures[f.name] for f in _functions_called(node) if f.name in captures]
        copies = [each.name for each in map(origin, node.input) if each.op == "VarHandleOp"]
        if len(takers) == 1 and len(takers[0]) == len(copies):
            blanks.update(zip(copies, takers[0]))
    for node in graph.node:
        if node.name in blanks:
            node.op = "Const"
            node.attr.clear()
            node.attr["dtype"].type = tf.resource.as_datatype_enum
        elif node.op == "AssignVariableOp" and node.input[0] in blanks:
            for unused in (nodes[node.input[1]], node):
                unused.op = "NoOp"
                unused.attr.clear()
                del unused.input[:]
    return blanks
