"""Whether a request for resources can ever fit a set of nodes, and how to say it."""

from __future__ import annotations

from collections.abc import Sequence

Resources = dict[str, float]

_SIZES = ("memory", "object_store_memory")


def can_never_fit(bundles: Sequence[Resources], strategy: str, nodes: Sequence[Resources]) -> bool:
    """True only when that is certain: a wrong "never" would fail a cell that could have run."""
    # Requests pinned to a node name resources that Ray adds by itself.
    bundles = [
        {name: amount for name, amount in bundle.items() if not _is_rays_own(name)}
        for bundle in bundles
    ]
    together = _sum(bundles)
    if strategy == "STRICT_PACK":
        return not any(_fits(together, node) for node in nodes)
    if strategy == "STRICT_SPREAD" and len(bundles) > len(nodes):
        return True
    if not _fits(together, _sum(nodes)):
        return True
    return any(bundles.count(each) > sum(_copies(each, node) for node in nodes) for each in bundles)


def describe(bundles: Sequence[Resources], copies: int = 1) -> str:
    shapes = [describe_resources(bundle) for bundle in bundles] * copies
    counted = {shape: shapes.count(shape) for shape in dict.fromkeys(shapes)}
    return " and ".join(
        shape if count == 1 else f"{count} times {shape}" for shape, count in counted.items()
    )


def describe_resources(resources: Resources) -> str:
    parts = [
        f"{amount / 2**30:.1f} GiB of {name}" if name in _SIZES else f"{amount:g} {name}"
        for name, amount in sorted(resources.items())
    ]
    return " with ".join(parts) or "nothing"


def _is_rays_own(name: str) -> bool:
    return name.startswith(("node:", "accelerator_type:")) or name == "bundle"


def _sum(parts: Sequence[Resources]) -> Resources:
    names = {name for part in parts for name in part}
    return {name: sum(part.get(name, 0) for part in parts) for name in names}


def _fits(wanted: Resources, node: Resources) -> bool:
    return _copies(wanted, node) >= 1


def _copies(wanted: Resources, node: Resources) -> float:
    ratios = [node.get(name, 0) / amount for name, amount in wanted.items() if amount > 0]
    return (min(ratios) + 1e-6) // 1 if ratios else float("inf")
