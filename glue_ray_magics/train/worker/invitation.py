"""What rank 0 sends to a new worker, which has not run the cell, so that it can take steps."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from glue_ray_magics.train.core.messages import Cell, Invitation
from glue_ray_magics.train.core.packing import Packed
from glue_ray_magics.train.worker.host import Host

_MODEL = "_glue_ray_model"


def invite(host: Host, cell: Cell, model: Any) -> Invitation:
    """The model, the names that its code reads, and this process's settings."""
    workspace, read = host.workspace, dict[str, Any]()
    packer, namespace = workspace.packer, workspace.namespace
    registrations: dict[str, Packed] = {}
    for key, registration in packer.registrations().items():
        with contextlib.suppress(Exception):  # The model holds those that it needs.
            registrations[key] = packer.pack(registration)
    payloads = {_MODEL: packer.pack(model, read)}
    wanted = set(payloads[_MODEL].usage.reads)
    while pending := (wanted & namespace.keys()) - payloads.keys() - packer.reserved:
        for name in pending:
            payloads[name] = packer.pack(namespace[name], read)
            wanted |= payloads[name].usage.reads
    visit = dataclasses.replace(
        cell,
        payloads=payloads,
        drop=[],
        state=workspace.state.changes({}, workspace.state.read()),
        registrations=registrations,
        on_request=frozenset(),
        guest_of=host.rank.calls,
    )
    return Invitation(visit)


def model_of(host: Host) -> Any:
    """On the guest, once it has received the invitation's cell."""
    return host.workspace.namespace.pop(_MODEL)
