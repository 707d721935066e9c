"""The checks behind `glue-ray doctor`. They only read, and stop at the first that fails."""

from __future__ import annotations

from collections.abc import Callable

from glue_ray_magics.backends.jobs.address import Address
from glue_ray_magics.backends.jobs.dashboard import Dashboard
from glue_ray_magics.backends.jobs.url_route import UrlRoute
from glue_ray_magics.common.versions import version_of
from glue_ray_magics.link.errors import ClusterError, GlueRayError, SettingError
from glue_ray_magics.link.frames import LinkBroken
from glue_ray_magics.session.backend import Finding

_OLDEST_RAY = (2, 4)


def require_supported(version: str) -> str:
    if version_of(version) < _OLDEST_RAY:
        raise ClusterError(f"The cluster runs Ray {version}. Sessions need Ray 2.4 or later.")
    return f"Ray {version}"


def diagnose(address: Address, authority: str | None) -> list[Finding]:
    reached = Finding("reachability", True, f"{address.url} answers")
    try:
        route = UrlRoute(address, authority)
        dashboard = Dashboard(route)
        version = dashboard.ray_version()
    except SettingError as error:
        return [Finding("settings", False, str(error))]
    except LinkBroken as fault:
        return [Finding("reachability", False, str(fault))]
    except ClusterError as refusal:
        return [reached, Finding("credentials", False, str(refusal))]

    checks: dict[str, Callable[[], str]] = {
        "version": lambda: require_supported(version),
        "credentials": lambda: _credentials(dashboard, route),
        "log access": lambda: _log_access(dashboard),
    }
    findings = [reached]
    for name, check in checks.items():
        try:
            findings.append(Finding(name, True, check()))
        except (LinkBroken, GlueRayError) as error:
            return [*findings, Finding(name, False, str(error))]
    return findings


def _credentials(dashboard: Dashboard, route: UrlRoute) -> str:
    dashboard.jobs()
    if route.token:
        return f"the token from {route.token.source} is accepted"
    return "the jobs API lets us in without a Ray token"


def _log_access(dashboard: Dashboard) -> str:
    """A session's output comes back through the log API, which an ingress may not pass."""
    fault: Exception = LinkBroken("The cluster lists no live node.")
    try:
        # One that has only just joined may not answer yet.
        for node in dashboard.live_nodes()[:3]:
            try:
                dashboard.log_names(node, "raylet.out")
            except LinkBroken as error:
                fault = error
            else:
                return "the log API answers"
    except (LinkBroken, ClusterError) as error:
        fault = error
    raise ClusterError(
        "Sessions need /api/v0/logs: check that any proxy passes it, and that the cluster has "
        f"ray[default]. {fault}"
    )
