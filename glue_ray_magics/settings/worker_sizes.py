"""What `%worker_type` means: Glue's names for machines, and plain sizes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from glue_ray_magics.settings.value_parsers import Kind, Refused

_GIB = 2**30
# CPUs and GiB, as AWS documents them.
_GLUE_TYPES = {
    "Z.2X": (8, 64),
    "Z.1X": (4, 32),
    "Standard": (4, 16),
    "G.025X": (2, 4),
    **{f"G.{size}X": (4 * size, 16 * size) for size in (1, 2, 4, 8, 12, 16)},
    **{f"R.{size}X": (4 * size, 32 * size) for size in (1, 2, 4, 8)},
}
_EXAMPLE = "cpu=4,memory=16Gi,gpu=1"
_PART = re.compile(
    r"(cpu|gpu|mem(?:ory)?)s?\s*[=:]\s*([0-9]{1,7}(?:\.[0-9]{1,3})?)\s*([mgt]i?b?\b)?"
)
_UNITS = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": _GIB, "ti": 2**40}


@dataclass(frozen=True)
class WorkerSize:
    """The size of one node."""

    cpus: int
    mebibytes: int
    gpus: int = 0

    @classmethod
    def of(cls, worker_type: str) -> WorkerSize:
        """Raises Refused."""
        if worker_type in _GLUE_TYPES:
            cpus, gibibytes = _GLUE_TYPES[worker_type]
            return cls(cpus, gibibytes * 1024)
        text = worker_type.lower()
        parts = {name[:3]: (float(number), unit) for name, number, unit in _PART.findall(text)}
        if _PART.sub("", text).strip(" ,;") or len(parts) < len(_PART.findall(text)):
            raise Refused
        if not {"cpu", "mem"} <= set(parts):
            raise Refused("A size names both cpu and memory.")
        (cpus_given, cpu_unit), (gpus, gpu_unit) = parts["cpu"], parts.get("gpu", (0.0, ""))
        if cpu_unit or gpu_unit or cpus_given < 1 or cpus_given % 1 or gpus % 1:
            raise Refused("Ray counts a node's CPUs and GPUs in whole numbers, from 1 CPU.")
        memory, unit = parts["mem"]
        if not unit:
            raise Refused("Give the memory a unit, such as Gi.")
        mebibytes = int(memory * _UNITS[unit.rstrip("b")] / 2**20)
        if mebibytes < 1024:
            raise Refused("Ray needs at least 1Gi of memory on a node.")
        return cls(int(cpus_given), mebibytes, int(gpus))

    @property
    def memory(self) -> str:
        """As Kubernetes writes it."""
        gibibytes, rest = divmod(self.mebibytes, 1024)
        return f"{self.mebibytes}Mi" if rest else f"{gibibytes}Gi"

    def __str__(self) -> str:
        return f"cpu={self.cpus},memory={self.memory}" + (f",gpu={self.gpus}" if self.gpus else "")


def is_glue_name(worker_type: str) -> bool:
    return worker_type in _GLUE_TYPES


def _parse(text: str) -> str:
    by_lower_case = {name.lower(): name for name in _GLUE_TYPES}
    return by_lower_case.get(text.lower()) or str(WorkerSize.of(text))


WORKER_TYPE = Kind("NAME|SIZE", f"{', '.join(_GLUE_TYPES)}, or a size such as {_EXAMPLE}", _parse)
