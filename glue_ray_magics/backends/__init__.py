"""The places where sessions run: this machine, any Ray cluster, Kubernetes, and AWS Glue."""

from __future__ import annotations

from glue_ray_magics.session.backend import Backend
from glue_ray_magics.settings.settings import Settings


def backend_for(settings: Settings) -> Backend:
    """The back end that the settings name. Each is imported only when it is used."""
    if settings["cluster"] == "local":
        from glue_ray_magics.backends.local import LocalBackend

        return LocalBackend(settings)
    if settings["cluster"] == "glue":
        from glue_ray_magics.backends.glue.backend import GlueBackend

        return GlueBackend(settings)
    from glue_ray_magics.backends.jobs.backend import JobsBackend

    if settings["cluster"] == "kubernetes":
        from glue_ray_magics.backends.kubernetes.provider import KubernetesProvider

        return JobsBackend(settings, KubernetesProvider(settings))
    from glue_ray_magics.backends.jobs.url_provider import UrlProvider

    return JobsBackend(settings, UrlProvider(settings["cluster"], settings["cluster_ca"]))
