"""The environment variables that a session's kernel and workers all need."""

from __future__ import annotations

import os

from glue_ray_magics.cluster.variable_names import FRAMEWORK_LOGS, LEGACY_OFF
from glue_ray_magics.link.spec import SessionSpec


def session_variables(spec: SessionSpec) -> dict[str, str]:
    return {
        "TF_USE_LEGACY_KERAS": "1" if spec.keras_version == 2 else "0",
        # The session and its workers use the same GPUs, and TensorFlow would take all their memory.
        "TF_FORCE_GPU_ALLOW_GROWTH": os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
        # Ray would fold lines that users print on purpose into "[repeated 5x]".
        "RAY_DEDUP_LOGS": "0",
        # Tune would swallow an interrupt, and let the cell go on.
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        # Ray Data then reports through tqdm_ray, whose bars we draw.
        "RAY_TQDM": "1",
        "RAY_TQDM_PATCH_PRINT": "0",
        LEGACY_OFF: "" if spec.legacy_ray else "1",
        FRAMEWORK_LOGS: "1" if spec.framework_logs else "",
        **spec.variables,
    }
