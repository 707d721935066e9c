"""`tf.data` pipelines on their way between the session and the workers.

A pipeline moves as its graph, so its functions are not traced again. Lookup tables are part of
the graph. Variables, Python functions and shuffles travel beside it, and are tied in on arrival.
The private names of TensorFlow that this needs are all here.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import os
import uuid
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Callable

from glue_ray_magics.common.cloud_pickle import UnpicklableError
from glue_ray_magics.train.keras import shuffles
from glue_ray_magics.train.keras.shuffles import Shuffle

# Each process numbers its traced functions from zero, so one that leaves gets this in its name.
_MARK = "_sent_"
_SUFFIX = _MARK + uuid.uuid4().hex[:8]
MOST_BYTES = 512 * 2**20  # of a pipeline whose graph is edited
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
        _tie_in_callables(graph, parts.callables)
        _tie_in_variables(graph, parts.variables)
        for node in graph.node:
            if node.name in parts.shuffles:
                node.attr["value"].tensor.CopyFrom(parts.shuffles[node.name].handle)
        data = graph.SerializeToString()
    variant = tf.raw_ops.DatasetFromGraph(graph_def=data)
    dataset = tf.data.experimental.from_variant(variant, element_spec)
    _known[dataset] = parts  # TensorFlow does not keep the variables and functions alive.
    _owners[dataset] = [shuffle.owner() for shuffle in parts.shuffles.values()]
    for shuffle in parts.shuffles.values():
        shuffle.note_pipeline(dataset)
    return dataset


def _tie_in_callables(graph: Any, callables: dict[bytes, Any]) -> None:
    tokens = {old: _python_functions().insert(call) for old, call in callables.items()}
    for node in _python_calls(graph):
        node.attr["token"].s = tokens[node.attr["token"].s].encode()


def _tie_in_variables(graph: Any, variables: dict[str, Any]) -> None:
    import tensorflow as tf

    for node in graph.node:
        if node.name in variables:
            handle = _components(variables[node.name])[0].handle
            node.attr["value"].tensor.ParseFromString(tf.io.serialize_tensor(handle).numpy())


def graph_of(dataset: Any) -> Any:
    import tensorflow as tf

    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    data = dataset._as_serialized_graph(strip_device_assignment=True, external_state_policy=policy)
    graph = tf.compat.v1.GraphDef.FromString(data.numpy())
    for node in _python_calls(graph):
        node.device = ""  # TensorFlow's stripping leaves a `py_function` a malformed one
    return graph


def live_graph(dataset: Any) -> Any:
    """A graph to edit and run in this process, or a text that says why there is none.

    It shares the pipeline's variables, caches and seed generators. It is None without a `map`.
    """
    import tensorflow as tf

    steps = list(_steps(dataset))
    arrived = [_known[step].graph for step in steps if step in _known and not step._inputs()]
    names = (type(step).__name__ for step in steps)
    if not any("Map" in name for name in names) and not any(b"MapDataset" in g for g in arrived):
        return None
    # A graph holds a copy of the pipeline's arrays.
    tensors = [tensor for step in steps for tensor in vars(step).get("_tensors", ())]
    size = sum(tensor.shape.num_elements() * tensor.dtype.size for tensor in tensors)
    if size + sum(map(len, arrived)) > MOST_BYTES:
        return f"its arrays take over {MOST_BYTES >> 20} MB"
    try:
        graph = graph_of(dataset)
    except tf.errors.OpError:
        return "TensorFlow cannot serialise it"
    _rename_functions(graph, _sent_name)
    _tie_in_variables(graph, _cut_out_variables(graph, _captured_variables(dataset)))
    if any(node.op.startswith(_CHANGING) for node in graph.node):
        return "it uses a table or a variable that may change"
    return graph


def from_graph(graph: Any, element_spec: Any, owners: list[Any]) -> Any:
    """`owners` are the pipelines whose functions and resources the graph names."""
    import tensorflow as tf

    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    dataset = tf.data.experimental.from_variant(variant, element_spec)
    _owners[dataset] = owners
    return dataset


def callables_of(nodes: Iterable[Any]) -> dict[bytes, Any]:
    """The Python functions that these nodes call, by their tokens."""
    tokens = (node.attr["token"].s for node in nodes if "PyFunc" in node.op)
    return {token: _python_functions().get(token.decode()) for token in tokens}


@contextlib.contextmanager
def adopted(graph: Any, callables: dict[bytes, Any]) -> Iterator[None]:
    """Changes a graph to call these. A pipeline that is built inside this may import it."""
    # Under names that this process has not used, since it would keep an earlier function.
    suffix = uuid.uuid4().hex[:8]
    _rename_functions(graph, lambda name: f"{name}_{suffix}")
    _tie_in_callables(graph, callables)
    context = importlib.import_module("tensorflow.python.eager.context").context()
    with contextlib.ExitStack() as stack:
        for function in graph.library.function:
            context.add_function_def(function)
            stack.callback(context.remove_function, function.signature.name)
        yield


def is_stateful(operation: str) -> bool:
    registry = importlib.import_module("tensorflow.python.framework.op_def_registry")
    return bool(registry.get(operation).is_stateful)


def untuned(dataset: Any) -> Any:
    """On a busy core, the end of a pass waits for the autotuner's next turn, which takes seconds.

    Without it, `AUTOTUNE` means a call for each thread, and a buffer that grows when it runs dry.
    """
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def cores() -> int:
    """As many as TensorFlow gives a pipeline threads."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def reduce_generator_state(state: Any) -> Any:
    """What `from_generator` keeps holds a lock and open iterators, which stay behind."""
    return type(state), (state._generator,)


def _take_apart(dataset: Any) -> Portable:
    import tensorflow as tf

    try:
        graph = graph_of(dataset)
    except tf.errors.OpError as error:
        raise _stuck("TensorFlow cannot serialise") from error
    _rename_functions(graph, _sent_name)
    parts = Portable(b"", captures=_captured_variables(dataset))
    parts.has_resources = any("HashTable" in n.op or n.op == "VarHandleOp" for n in graph.node)
    parts.variables = _cut_out_variables(graph, parts.captures)
    parts.shuffles = shuffles.cut_out(graph, dataset)
    shuffles.write_in_fixed_seeds(graph)
    _forget_resources(graph)
    parts.callables = callables_of(_nodes(graph))
    if any(call is None for call in parts.callables.values()):
        raise _stuck("calls Python code which no longer exists")
    if any(node.op.startswith(_CHANGING) for node in graph.node):
        constants = (n.attr["value"].SerializeToString() for n in graph.node if n.op == "Const")
        parts.contents = hashlib.sha1(b"".join(constants), usedforsecurity=False).digest()
    parts.graph = graph.SerializeToString()
    return parts


def _forget_resources(graph: Any) -> None:
    """Each process numbers caches and generators from zero, and would find its own by the name."""
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        if node.op in ("CacheDatasetV2", "RandomDatasetV2"):
            nodes[node.input[2]].attr["value"].tensor.resource_handle_val[0].name = "none"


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


def functions_called(node: Any) -> Iterator[Any]:
    for value in node.attr.values():
        yield from [value.func] if value.HasField("func") else value.list.func


def _sent_name(name: str) -> str:
    return name if _MARK in name else name + _SUFFIX


def _rename_functions(graph: Any, rename: Callable[[str], str]) -> None:
    names = {f.signature.name: rename(f.signature.name) for f in graph.library.function}
    for function in graph.library.function:
        function.signature.name = names[function.signature.name]
    for node in _nodes(graph):
        node.op = names.get(node.op, node.op)
        for called in functions_called(node):
            called.name = names.get(called.name, called.name)


def _components(variable: Any) -> Any:
    return getattr(variable, "values", (variable,))


def _steps(dataset: Any) -> Iterator[Any]:
    pending = [dataset]
    while pending:
        step = pending.pop()
        pending += step._inputs()
        yield step


def _captured_variables(dataset: Any) -> dict[str, list[Any]]:
    """The variables that each of a pipeline's functions takes, in the order that it does."""
    found = {}
    for step in _steps(dataset):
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
        takers = [captures[f.name] for f in functions_called(node) if f.name in captures]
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
