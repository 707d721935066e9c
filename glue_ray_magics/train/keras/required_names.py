"""The private names of TensorFlow and Keras that must exist before a worker trains with them.

Patching a name that has moved, or reading it with a default, would give wrong numbers and no
error. `tf_private`, `process_state`, `sequences` and `keras_state.keras_private` use them.
"""

from __future__ import annotations

import dataclasses
import sys
from types import CodeType, ModuleType

from glue_ray_magics.common.private_names import KERAS, TENSORFLOW, Project
from glue_ray_magics.train.keras import tf_private

# For each module, its own names and, with a leading dot, attributes that its code gives to objects.
Table = dict[str, str]

TENSORFLOW_NAMES: Table = {
    "autograph.core.ag_ctx": "ControlStatusCtx Status.ENABLED",
    "autograph.impl.api": "tf_convert .autograph_info__",
    "data.ops.dataset_ops": "DatasetV2._inputs DatasetV2._functions DatasetV2._as_serialized_graph",
    "distribute.collective_all_reduce_strategy": "CollectiveAllReduceExtended._use_merge_call",
    "distribute.values": "DistributedVariable SyncOnReadVariable._get_cross_replica",
    "eager.context": "Context.configure_collective_ops _device_parsing_cache ._context_handle "
    "._seed ._rng Context.function_call_options FunctionCallOptions",
    "eager.function": "ConcreteFunction._call_flat",
    "eager.polymorphic_function.polymorphic_function": "._jit_compile ._autograph",
    "framework.ops": "Operation._add_control_input Operation._update_input "
    "_gradient_registry._registry ._op_type",
    "ops.custom_gradient": ".CustomGradient-%s",
    "ops.gen_random_ops": " ".join(tf_private.DRAWS),
    "ops.gen_stateless_random_ops_v2": " ".join(tf_private.DRAWS.values()),
    "ops.resource_variable_ops": "ResourceVariable ._unique_id",
    "ops.script_ops": "_py_funcs._funcs ._func",
    "ops.stateful_random_ops": f"Generator.{tf_private.GENERATOR_ADVANCE} global_generator",
}
KERAS_2_NAMES: Table = {
    "backend": "_SEED_GENERATOR _USE_GENERATOR_FOR_RNG OBSERVED_NAMES ._keras_logits",
    "engine.base_layer": "Layer._flatten_layers ._keras_mask ._trainable ._inbound_nodes "
    "._thread_local ._metrics_lock ._obj_reference_counts_dict",
    "engine.compile_utils": "._user_metrics ._user_weighted_metrics",
    "engine.data_adapter": "KerasSequenceAdapter._handle_multiprocessing ._keras_sequence",
    "engine.functional": "Functional._init_graph_network Functional._insert_layers "
    "._nodes_by_depth ._nested_inputs ._nested_outputs ._network_nodes ._tensor_usage_count",
    "engine.training": "inject_functional_model_class ._train_counter ._steps_per_execution "
    "._compiled_trainable_state ._is_compiled ._eval_data_handler ._distribution_strategy "
    f"._checkpoint .compiled_loss .compiled_metrics .{tf_private.VALIDATING}",
    "layers.normalization.batch_normalization": "BatchNormalizationBase._moments .fused_batch_norm",
    "metrics.base_metric": "._fn",
    "mixed_precision.policy": "_global_policy",
    "utils.losses_utils": "apply_valid_mask",
}
KERAS_3_NAMES: Table = {
    "activations.activations": "._keras_logits",
    "backend.common.global_state": "get_global_attribute set_global_attribute",
    "backend.common.masking": "._keras_mask",
    "backend.common.variables": "._value",
    "backend.tensorflow.optimizer": f"TFOptimizer.{tf_private.KERAS_3_ALL_REDUCE}",
    "backend.tensorflow.trainer": "._eval_epoch_iterator ._distribute_strategy "
    f".{tf_private.VALIDATING}",
    "layers.layer": "Layer._flatten_layers ._tracker ._losses ._loss_ids",
    "layers.normalization.batch_normalization": "BatchNormalization._moments",
    "losses.loss": "scale_loss_for_distribution reduce_values apply_mask",
    "metrics.reduction_metrics": "._fn",
    "models.model": "inject_functional_model_class",
    "ops.function": "._inputs_struct ._outputs_struct ._nodes_by_depth ._operations_by_depth",
    "ops.operation": "._inbound_nodes ._outbound_nodes",
    "trainers.compile_utils": "CompileLoss CompileMetrics MetricsList ._user_metrics "
    "._user_weighted_metrics",
    "trainers.data_adapters.py_dataset_adapter": "PyDatasetAdapter._get_iterator "
    "PyDatasetAdapter._standardize_batch .py_dataset .enqueuer",
    "trainers.trainer": "._compile_loss ._compile_metrics .steps_per_execution",
    "utils.tracking": ".stored_ids",
}


def check(library: ModuleType) -> None:
    """Raises MovedNameError. `library` is TensorFlow or either Keras, completely imported."""
    if library.__name__ == TENSORFLOW.package:
        project, root, table = TENSORFLOW, "tensorflow.python", TENSORFLOW_NAMES
    else:
        project = dataclasses.replace(KERAS, package=library.__name__)
        root = tf_private.source_of(library)
        table = KERAS_3_NAMES if tf_private.is_keras_3(library) else KERAS_2_NAMES
    for module, names in table.items():
        _check_module(project, f"{root}.{module}", names.split())


def _check_module(project: Project, module: str, names: list[str]) -> None:
    project.find(module)
    attributes = {name[1:] for name in names if name[0] == "."}
    for name in names:
        if name[0] != ".":
            project.find(f"{module}:{name}")
    if attributes:
        # Making objects to look at would use up seeds and layers' names, so the code is read.
        loader = sys.modules[module].__loader__
        for name in sorted(attributes - _words(loader.get_code(module))):  # type: ignore[union-attr]
            raise project.moved(f"{name} in {module}")


def _words(code: CodeType) -> set[str]:
    found = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    return found.union(*(_words(each) for each in code.co_consts if isinstance(each, CodeType)))
