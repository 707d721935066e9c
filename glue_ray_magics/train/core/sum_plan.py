"""Who sends what to whom when the ranks add up an array. It knows no sockets.

The number of ranks is split into factors, and each factor is a round in which the ranks meet in
teams of that size. A team cuts what it holds into one piece for each member, who adds that piece
up. The finished pieces then go back through the same teams. So no rank sends more than twice the
array, however many there are, and all end with the same bits.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

# Each member of a team costs a message, and each round a wait.
_LARGEST_MERGED_TEAM = 4
# Below this, a sum's cost is in its number of messages and not in their size.
SMALL_BYTES = 2**16


class Round(NamedTuple):
    """One rank's meeting with its team."""

    team: tuple[int, ...]  # in rank order, this rank included
    pieces: tuple[slice, ...]  # what each of them adds up
    is_cut: bool  # If not, all add up the same piece, and nothing has to go back.


def _factors(size: int) -> list[int]:
    found: list[int] = []
    factor = 2
    while size > 1:
        if size % factor:
            factor += 1
            continue
        size //= factor
        if found and found[-1] * factor <= _LARGEST_MERGED_TEAM:
            found[-1] *= factor
        else:
            found.append(factor)
    return sorted(found, reverse=True)


@functools.lru_cache(maxsize=4096)
def teams(index: int, size: int) -> tuple[tuple[int, ...], ...]:
    """Neighbours meet first, when the pieces are largest, as they are likely to share a node."""
    found, stride = [], 1
    for factor in _factors(size):
        first = index - index // stride % factor * stride
        found.append(tuple(range(first, first + factor * stride, stride)))
        stride *= factor
    return tuple(found)


def partners(index: int, size: int) -> set[int]:
    return {other for team in teams(index, size) for other in team} - {index}


@functools.lru_cache(maxsize=4096)
def rounds(index: int, size: int, length: int, item_bytes: int) -> tuple[Round, ...]:
    found, start = [], 0
    own = teams(index, size)
    is_small = length * item_bytes * sum(len(team) - 1 for team in own) <= SMALL_BYTES
    for team in own:
        # A last pair sends no more if it swaps all that it holds, and that saves a round.
        if is_small or (team is own[-1] and len(team) == 2):
            found.append(Round(team, (slice(start, start + length),) * len(team), False))
            continue
        edges = [start + length * n // len(team) for n in range(len(team) + 1)]
        found.append(Round(team, tuple(map(slice, edges, edges[1:])), True))
        place = team.index(index)
        start, length = edges[place], edges[place + 1] - edges[place]
    return tuple(found)


def traffic(index: int, size: int, length: int, item_bytes: int) -> tuple[int, int]:
    """The bytes that a rank sends for one sum, and how often it waits for others."""
    sent = waits = 0
    for team, pieces, is_cut in rounds(index, size, length, item_bytes):
        lengths = [piece.stop - piece.start for piece in pieces]
        own = lengths[team.index(index)]
        sent += sum(lengths) - own + is_cut * own * (len(team) - 1)
        waits += 1 + is_cut
    return sent * item_bytes, waits
