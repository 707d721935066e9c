"""`tf.data` pipelines on their way between the session and the workers."""

from __future__ import annotations

import weakref
from typing import Any

from glue_ray_magics.common.cloud_pickle import UnpicklableError

_graphs: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


def dataset_graph(dataset: Any) -> bytes:
    """A `tf.data` pipeline as a graph. Raises if the graph would not work in another process."""
    import tensorflow as tf

    if dataset not in _graphs:
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE
        try:
            data = dataset._as_serialized_graph(
                strip_device_assignment=True, external_state_policy=policy
            ).numpy()
        except tf.errors.OpError as error:
            raise _stuck("TensorFlow cannot serialise") from error
        functions = tf.compat.v1.GraphDef.FromString(data).library.function
        if any("PyFunc" in node.op for function in functions for node in function.node_def):
            raise _stuck("calls Python code")
        resource = tf.resource.as_datatype_enum
        if any(arg.type == resource for f in functions for arg in f.signature.input_arg):
            raise _stuck("uses a variable or a table")
        _graphs[dataset] = data
    return _graphs[dataset]


def _stuck(reason: str) -> UnpicklableError:
    advice = "Build the pipeline inside the cell, or pass the arrays that it is made from."
    return UnpicklableError(f"it is a tf.data pipeline that {reason}", advice)


def dataset_from_graph(graph: bytes, element_spec: Any) -> Any:
    import tensorflow as tf

    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
    dataset = tf.data.experimental.from_variant(variant, element_spec)
    _graphs[dataset] = graph
    return dataset
