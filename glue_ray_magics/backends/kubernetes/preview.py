"""The manifest that a session would get, for `%kubernetes_manifest` and `glue-ray manifest`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import yaml

from glue_ray_magics.backends.kubernetes.manifest import masked, ray_job_manifest

if TYPE_CHECKING:
    from glue_ray_magics.settings.settings import Settings


def manifest_text(settings: Settings) -> str:
    """Reaches nothing, and needs no kubeconfig."""

    class Dumper(yaml.SafeDumper):
        """Writes the entrypoint as a block, so that it can be read."""

    def text(dumper: Dumper, value: str) -> yaml.ScalarNode:
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, "|" * ("\n" in value))

    Dumper.add_representer(str, text)
    manifest = masked(ray_job_manifest(settings.to_spec([]), settings))
    if namespace := settings["kubernetes_namespace"]:
        manifest["metadata"]["namespace"] = namespace
    return yaml.dump(manifest, Dumper=Dumper, sort_keys=False, width=1000)
