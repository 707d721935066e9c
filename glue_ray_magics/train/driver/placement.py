"""Which nodes a group's workers go on. It is arithmetic alone, and asks Ray nothing."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from glue_ray_magics.link.errors import ResourceError
from glue_ray_magics.train.core.places import Node, Place

# A worker holds no CPU, so memory is what bounds their number. With a model it needs more.
_WORKER_MEMORY = 200 * 2**20
# An autoscaler does not tell what it can give. No cluster gives more than this.
_LARGEST_NODE = Node("", "", cpus=1024, gpus=64)
_MOST_WORKERS = 10_000


@dataclass(frozen=True)
class Shape:
    """The group that was asked for. None leaves the choice to us."""

    workers: int | None = None
    cpus: int | None = None
    gpus: float | None = None
    min_workers: int | None = None


@dataclass(frozen=True)
class Offer:
    """What the cluster has, and what it may yet get."""

    nodes: Sequence[Node]  # those that are up, in the order in which they are taken
    limit: int | None = None  # how many nodes the session may use
    # The nodes that can still come. None if an autoscaler may bring nodes of any size.
    later: Sequence[Node] | None = ()
    taken: Mapping[str, float] = field(default_factory=dict)  # other work's GPUs, by node id


@dataclass(frozen=True)
class Plan:
    """The workers that can start now, and what the rest wait for."""

    places: list[Place]
    gpus: float  # of each worker
    wanted: int
    missing_nodes: int = 0
    for_missing_nodes: int = 0  # how many workers wait for those nodes
    for_taken_gpus: int = 0  # how many wait for GPUs that other work holds

    @property
    def nodes(self) -> int:
        return len({place.node for place in self.places})


def settle(shape: Shape, offer: Offer) -> tuple[Shape, str | None]:
    """The shape with its GPUs chosen, and a notice if the choice may surprise.

    Raises ResourceError if the cluster can never hold that group.
    """
    notice, known = None, [*offer.nodes, *(offer.later or ())]
    if shape.gpus is None:
        shape = replace(shape, gpus=int(any(node.gpus >= 1 for node in _fitting(shape, known))))
        if shape.gpus and (most := _capacity(shape, offer)) < _least(shape):
            shape = replace(shape, gpus=0)
            share = math.floor(100 / math.ceil(_least(shape) / most)) / 100
            notice = (
                f"This cell trains on CPUs: it asks for {_least(shape)} workers, and the session "
                f"has {count(most, 'GPU')}. Leave --workers out for one worker per GPU, share "
                f"them with --gpus {share:g}, or give --gpus 0 if CPUs are what you want."
            )
    most = _capacity(shape, offer)
    if most >= _least(shape):
        return shape, notice
    has = f"The nodes have {_describe(known)}."
    if not most:
        raise ResourceError(
            f"No node has {shape.cpus or 1} CPUs and {shape.gpus:g} GPUs for a worker. {has} "
            "Ask for less, or use a cluster with larger nodes."
        )
    each = f" with {shape.gpus:g} GPUs each" if shape.gpus else ""
    within = f" on the session's {count(offer.limit, 'node')}" if offer.limit else ""
    advice = "raise %number_of_workers (after %stop_session)" if offer.limit else "add nodes"
    raise ResourceError(
        f"{_least(shape)} workers{each} do not fit: there is room for at most {most}{within}. "
        f"{has} Ask for fewer, or {advice}."
    )


def make_plan(shape: Shape, offer: Offer) -> Plan:
    """For a settled shape. Each node takes one worker before any takes another.

    Without a number of workers, that is one to a node, or as many as the GPUs hold.
    """
    gpus = shape.gpus or 0
    live = _fitting(shape, offer.nodes)
    free = {node.id: _room(node, gpus, offer.taken.get(node.id, 0)) for node in live}
    usable = [node for node in live if free[node.id]]
    full = [node for node in live if not free[node.id]]
    nodes = [*usable, *_expected(shape, offer, usable), *full][: offer.limit]
    rooms = [_room(node, gpus) if gpus or shape.workers else 1 for node in nodes]
    if not (gpus or shape.workers) and shape.min_workers:
        shape = replace(shape, workers=max(shape.min_workers, len(nodes)))
        rooms = [_room(node, gpus) for node in nodes]
    wanted = shape.workers or sum(rooms)
    # GPUs that other work holds are counted on last.
    open_rooms = [min(room, free.get(node.id, room)) for node, room in zip(nodes, rooms)]
    turns = _take_turns(open_rooms, wanted)
    shares = collections.Counter(turns)
    awaited = [index for index in turns if not nodes[index].id]
    return Plan(
        [Place(nodes[index], gpus, shares[index]) for index in turns if nodes[index].id],
        gpus,
        wanted,
        missing_nodes=len(set(awaited)),
        for_missing_nodes=len(awaited),
        for_taken_gpus=min(wanted, sum(rooms)) - len(turns),
    )


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _least(shape: Shape) -> int:
    return shape.min_workers or shape.workers or 1


def _fitting(shape: Shape, nodes: Sequence[Node]) -> list[Node]:
    return [n for n in nodes if n.cpus >= (shape.cpus or 0) and _room(n, shape.gpus or 0)]


def _room(node: Node, gpus: float, taken: float = 0) -> int:
    """How many workers a node holds. A fraction never spans two GPUs."""
    by_memory = max(math.ceil(node.cpus), int(node.memory // _WORKER_MEMORY))
    if not gpus:
        return by_memory
    whole, part = divmod(round(node.gpus - taken, 4), 1)
    if gpus >= 1:
        return int(whole // gpus)
    return min(int(whole * int(1 / gpus + 1e-6)) + int(part / gpus + 1e-6), max(by_memory, 64))


def _capacity(shape: Shape, offer: Offer) -> int:
    later = [_LARGEST_NODE] * (offer.limit or _MOST_WORKERS) if offer.later is None else offer.later
    rooms = [_room(node, shape.gpus or 0) for node in _fitting(shape, [*offer.nodes, *later])]
    return min(sum(sorted(rooms, reverse=True)[: offer.limit]), _MOST_WORKERS)


def _expected(shape: Shape, offer: Offer, usable: list[Node]) -> list[Node]:
    """The nodes to wait for. An autoscaler's are taken to be like the largest that is up."""
    if offer.later is not None:
        return _fitting(shape, offer.later)
    gpus = shape.gpus or 0
    least = Node("", "", shape.cpus or 1, math.ceil(gpus))
    like = replace(max(usable, key=lambda n: _room(n, gpus), default=least), id="", host="")
    if offer.limit is not None:
        return [like] * (offer.limit - len(usable))
    # A plain script has no ceiling, so it gets no more nodes than its workers need.
    room = sum(_room(node, gpus, offer.taken.get(node.id, 0)) for node in usable)
    lacking = (shape.workers or _least(shape)) - room
    return [like] * min(math.ceil(lacking / _room(like, gpus)), _MOST_WORKERS if usable else 1)


def _take_turns(rooms: list[int], wanted: int) -> list[int]:
    """For each worker, the index of its node."""
    turns = (i for turn in range(max(rooms, default=0)) for i, n in enumerate(rooms) if turn < n)
    return list(itertools.islice(turns, wanted))


def _describe(nodes: list[Node]) -> str:
    kinds = collections.Counter(f"{node.cpus:g} CPUs and {node.gpus:g} GPUs" for node in nodes)
    return "; ".join(f"{kind} ({count(n, 'node')})" for kind, n in kinds.items()) or "no CPUs"
