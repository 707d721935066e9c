"""What PyTorch keeps for the whole process. Nothing here runs before it has been imported."""

from __future__ import annotations

import functools
import sys

from glue_ray_magics.train.core.settings import Entries, Setting

# Each is read by the first function of `torch`, and written by the second.
_OPTIONS = {
    "get_default_dtype": "set_default_dtype",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
    "is_anomaly_enabled": "set_anomaly_enabled",
    "is_grad_enabled": "set_grad_enabled",
}
_CUDNN = ("enabled", "benchmark", "deterministic")


def _read_options() -> Entries:
    torch = sys.modules["torch"]
    entries = {name: getattr(torch.backends.cudnn, name) for name in _CUDNN}
    for name in _OPTIONS:
        try:
            entries[name] = getattr(torch, name)()
        except RuntimeError:  # The precision has no one value once `fp32_precision` has been set.
            continue
    # By name, since unpickling a dtype would import PyTorch on a worker that does not use it.
    return {**entries, "get_default_dtype": str(torch.get_default_dtype()).partition(".")[2]}


def _write_options(entries: Entries) -> None:
    torch = sys.modules["torch"]
    for name, value in entries.items():
        if value is None:
            continue
        if name in _CUDNN:
            setattr(torch.backends.cudnn, name, value)
        else:
            is_dtype = name == "get_default_dtype"
            getattr(torch, _OPTIONS[name])(getattr(torch, value) if is_dtype else value)


def read_random() -> Entries:
    torch = sys.modules["torch"]
    return {"seed": torch.initial_seed(), "state": torch.get_rng_state().numpy().tobytes()}


def write_random(entries: Entries) -> None:
    torch = sys.modules["torch"]
    if entries.get("seed", torch.initial_seed()) != torch.initial_seed():
        torch.manual_seed(entries["seed"])  # which also seeds the GPUs
    if "state" in entries:
        torch.set_rng_state(torch.frombuffer(bytearray(entries["state"]), dtype=torch.uint8))


@functools.cache
def settings() -> list[Setting]:
    return [
        Setting("PyTorch's options", "torch", _read_options, _write_options),
        Setting("PyTorch's random state", "torch", read_random, write_random, in_lockstep=True),
    ]
