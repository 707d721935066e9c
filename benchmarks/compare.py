"""Measures contenders side by side, in interleaved rounds, and reports their ratios."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Comparison:
    name: str
    samples: dict[str, list[float]]

    def median(self, contender: str) -> float:
        return statistics.median(self.samples[contender])

    def ratios(self, contender: str, peer: str) -> list[float]:
        """One for each round, so that a slow minute of the machine's cancels out."""
        return [ours / theirs for ours, theirs in zip(self.samples[contender], self.samples[peer])]

    def ratio(self, contender: str, peer: str) -> float:
        return statistics.median(self.ratios(contender, peer))

    def describe_ratio(self, contender: str, peer: str) -> str:
        ratios = self.ratios(contender, peer)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        return f"{contender} / {peer}: {self.ratio(contender, peer):.2f} ({spread})"

    def __str__(self) -> str:
        first, *peers = self.samples
        lines = [f"{self.name} ({len(self.samples[first])} rounds)"]
        for contender, samples in self.samples.items():
            spread = f"{min(samples):.4g} to {max(samples):.4g}"
            lines.append(f"  {contender}: {self.median(contender):.4g} ({spread})")
        lines += [f"  {self.describe_ratio(first, peer)}" for peer in peers]
        return "\n".join(lines)


def compare(name: str, contenders: dict[str, Callable[[], float]], rounds: int = 10) -> Comparison:
    """Each contender returns one measurement. The first is compared with each of the others."""
    samples: dict[str, list[float]] = {contender: [] for contender in contenders}
    order = list(contenders)
    for _ in range(rounds):
        for contender in order:
            samples[contender].append(contenders[contender]())
        # Nobody always runs in the wake of the same rival.
        order.reverse()
    return Comparison(name, samples)
