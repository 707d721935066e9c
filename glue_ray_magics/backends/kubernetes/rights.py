"""Asks Kubernetes whether we have the rights in role.yaml, before anything is made."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import yaml

from glue_ray_magics.backends.kubernetes.api import ASK_FOR_THE_ROLE, Api, Forbidden

ROLE = Path(__file__).with_name("role.yaml")
_WAYS_IN = ("pods/proxy", "pods/portforward")  # either serves


class Right(NamedTuple):
    """One verb on one resource."""

    group: str
    resource: str
    verb: str

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}"


def require_rights(api: Api) -> list[Right]:
    """Raises Forbidden if a session could not run, or not be stopped. Returns what else we lack."""
    rights = [
        Right(rule["apiGroups"][0], rule["resources"][0], verb)
        for rule in yaml.safe_load(ROLE.read_bytes())["rules"]
        for verb in rule["verbs"]
    ]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda right: _allowed(api, right), rights))
    missing = [right for right, allowed in zip(rights, answers) if not allowed]
    lacking = {right.resource for right in missing}
    if lacking and not any(lacking == {way} for way in _WAYS_IN):
        raise Forbidden(
            f"In namespace {api.namespace}, Kubernetes does not let you "
            f"{', '.join(map(str, missing))}. {ASK_FOR_THE_ROLE}"
        )
    return missing


def _allowed(api: Api, right: Right) -> bool:
    resource, _, subresource = right.resource.partition("/")
    question = {
        "namespace": api.namespace,
        "group": right.group,
        "resource": resource,
        "subresource": subresource,
        "verb": right.verb,
    }
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    review = api.call("POST", path, json={"spec": {"resourceAttributes": question}})
    return bool(review["status"]["allowed"])
