"""The lines that Ray and TensorFlow write in every healthy run."""

from __future__ import annotations

import re

_INFO_LINE = re.compile(
    r"""
      I\d{4}\ \d\d:\d\d:[\d.]+\ +\d+\ [\w.-]+:\d+\]                      # absl and glog
    | \d{4}-\d\d-\d\d\ [\d:.]+:\ I\ \S+:\d+\]                            # older TensorFlow
    | \d{4}-\d\d-\d\d\ [\d:,]+\t(?:INFO|DEBUG)\ [\w.]+:\d+\ --           # Ray, in Python
    | (?:\x1b\[[\d;]*m)*\[\d{4}-\d\d-\d\d\ [\d:,]+\ [DI]\ \d+\ \d+\]     # Ray, in C++
    | INFO:(?:tensorflow|absl):
    | /job:worker/replica:\d+/task:\d+$                                  # the rest of such a line
    """,
    re.VERBOSE,
)

# Warnings that appear in every healthy run, and that users can do nothing about.
_HARMLESS = re.compile(
    "|".join(
        re.escape(text)
        for text in (
            "All log messages before absl::InitializeLog() is called",
            "To enable the following instructions:",
            "To enable them in other operations, rebuild TensorFlow",
            "Unable to register cuDNN factory",
            "Unable to register cuFFT factory",
            "Unable to register cuBLAS factory",
            "computation placer already registered",
            "Could not find cuda drivers on your machine",
            "failed call to cuInit",
            "=== Source Location Trace: ===",
            "stream_executor/cuda/cuda_status.cc:",
            "TF-TRT Warning: ",
            "Falling back to the default Eigen-based implementation",
            "Could not load dynamic library 'libcu",
            "Could not load dynamic library 'libnvinfer",
            "Local rendezvous is aborting with status: OUT_OF_RANGE",
            "does not implement the AsGraphDefInternal() method",
            "Truncating long operator name to",
            "AUTO sharding policy will apply DATA sharding policy",
            "Failed to establish connection to the metrics exporter agent",
            "Failed to establish connection to the event+metrics exporter agent",
            "Ray's object store is configured to use only",
            "has constructor arguments in the object store and max_restarts > 0",
            "Cluster resources are not enough to run any task from",
        )
    )
)


def is_routine(line: str) -> bool:
    return bool(_INFO_LINE.match(line)) or is_harmless(line)


def is_harmless(warning: str) -> bool:
    return bool(_HARMLESS.search(warning))
