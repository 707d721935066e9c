"""Waits until the cluster has room for a group, and says what it waits for."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Callable

from glue_ray_magics.link.errors import ResourceError
from glue_ray_magics.train.driver import nodes
from glue_ray_magics.train.driver.durations import seconds_from
from glue_ray_magics.train.driver.placement import Offer, Plan, Shape, count, make_plan, settle
from glue_ray_magics.train.driver.reservations import Request

TIMEOUT_VARIABLE = "GLUE_RAY_WORKER_TIMEOUT"
# With the minimum there, how long the rest are waited for.
PATIENCE_SECONDS = 10.0
# For how long no node may be starting before the cluster is taken as it is.
UNHEEDED_SECONDS = 30.0
# An embedded node that fits always comes, and soon.
_EMBEDDED_SECONDS = 60.0
# A group that has just ended takes a moment to free its GPUs, which is not worth a line.
_QUIET_SECONDS = 2.0
_REMIND_SECONDS = 60.0
_LOOK_SECONDS = 0.25


def worker_timeout() -> float:
    return seconds_from(TIMEOUT_VARIABLE, 900)


def wait_for_room(asked: Shape, notice: Callable[[str], None]) -> tuple[Shape, Plan]:
    """The shape with its GPUs chosen, and the workers to start with. Raises ResourceError."""
    timeout, began, request = worker_timeout(), time.monotonic(), Request()
    patience, grace = PATIENCE_SECONDS, UNHEEDED_SECONDS
    if nodes.is_embedded():
        patience = grace = _EMBEDDED_SECONDS
    said, said_at, has_given_up = "", 0.0, False
    try:
        while True:
            offer, waited = nodes.read_offer(), time.monotonic() - began
            if has_given_up:
                offer = replace(offer, later=())
            elif not (offer.nodes or offer.later):
                offer = replace(offer, later=None)  # someone may be starting the first by hand
            shape, surprise = _settle(asked, offer, has_given_up)
            plan = make_plan(shape, offer)
            is_whole = len(plan.places) == plan.wanted
            can_come = plan.missing_nodes or plan.for_taken_gpus
            is_late = waited > timeout
            has_floor = plan.nodes >= nodes.node_floor() or not plan.missing_nodes or is_late
            has_least = len(plan.places) >= (shape.min_workers or shape.workers or 1)
            is_enough = has_least and has_floor and (waited > patience or is_late or not can_come)
            if is_whole or is_enough:
                for text in filter(None, [surprise, _shortfall(shape, offer, plan)]):
                    notice(text)
                return shape, plan
            request.ask(shape, offer, plan)
            text = _awaited(plan, request.starting)
            if is_late:
                raise ResourceError(
                    f"Gave up after {timeout:g} s of waiting for {text} Ask for fewer with "
                    f"--workers or --min-workers, or wait longer: %env {TIMEOUT_VARIABLE}=SECONDS."
                )
            if waited > _QUIET_SECONDS and (text != said or waited - said_at > _REMIND_SECONDS):
                notice(f"Waiting ({waited:.0f} s so far) for {text}")
                said, said_at = text, waited
            has_given_up |= bool(plan.missing_nodes) and request.unheeded_seconds > grace
            time.sleep(_LOOK_SECONDS)
    finally:
        request.withdraw()


def _settle(shape: Shape, offer: Offer, has_given_up: bool) -> tuple[Shape, str | None]:
    try:
        return settle(shape, offer)
    except ResourceError as error:
        if not has_given_up:
            raise
        raise ResourceError(
            f"{error} The cluster was asked for more nodes, and starts none: it has no autoscaler, "
            "no such node type, or has reached its limits. `ray status` on its head tells which."
        ) from None


def _awaited(plan: Plan, starting: int) -> str:
    parts = []
    if plan.missing_nodes:
        kind = " with GPUs" if plan.gpus else ""
        state = f"{starting} starting" if starting else "asked for"
        parts.append(f"{count(plan.missing_nodes, 'node')}{kind} ({state})")
    if plan.for_taken_gpus:
        parts.append("GPUs that other work holds")
    room = f"there is room for {len(plan.places)} of {count(plan.wanted, 'worker')}"
    return f"{' and '.join(parts) or 'more nodes'}: {room}."


def _shortfall(shape: Shape, offer: Offer, plan: Plan) -> str | None:
    if len(plan.places) < plan.wanted:
        why = "other work holds GPUs" if plan.for_taken_gpus else "not all nodes are up"
        return (
            f"Starting with {len(plan.places)} of {plan.wanted} workers, as {why}. "
            "More join when there is room."
        )
    spread = min(shape.workers or offer.limit or 0, offer.limit or 0)
    if not plan.gpus and len(offer.nodes) < spread:
        return f"Only {len(offer.nodes)} of {spread} nodes are up, so the workers use those."
    return None
