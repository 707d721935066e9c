"""Says when TensorFlow cannot use the GPUs that a worker was given, and why."""

from __future__ import annotations

import os
import shutil

import tensorflow as tf


def usable() -> int:
    """Listing them does not set them up, so a cell can still configure them."""
    return len(tf.config.list_physical_devices("GPU"))


def complaint(given: float, has_strategy: bool) -> str | None:
    if given and not usable():
        return (
            f"This cell trains on CPUs: the worker holds a GPU that TensorFlow {tf.__version__} "
            f"cannot use, because {_cause()} With --gpus 0, the workers leave the GPUs alone."
        )
    if given > 1 and not has_strategy:
        return (
            f"Each worker holds {given:g} GPUs and trains on the first. Leave --gpus out for one "
            "worker on each."
        )
    return None


def _cause() -> str:
    series = ".".join(tf.__version__.split(".")[:2])
    install = (
        f"%stop_session and then %additional_python_modules tensorflow[and-cuda]=={series}.* (in a "
        'script: pip install "glue-ray-magics[gpu]").'
    )
    if not tf.test.is_built_with_gpu_support():
        return f"it was built for CPUs alone. Run {install}"
    if not (os.path.exists("/proc/driver/nvidia") or shutil.which("nvidia-smi")):
        return (
            "its node has no NVIDIA driver. Install one, or start the node's container with its "
            f"GPUs. If CUDA's libraries are missing too, run {install}"
        )
    return f"it cannot load CUDA's libraries, or the driver is too old for them. Run {install}"
