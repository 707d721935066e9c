"""The magic that shows what a session on Kubernetes would be made from."""

from __future__ import annotations

from collections.abc import Callable

from glue_ray_magics.settings.settings import Settings


def kubernetes_magics(settings: Settings) -> dict[str, Callable[[str], None]]:
    def kubernetes_manifest(argument: str) -> None:
        """Show the RayJob that a session on Kubernetes would get. Creates nothing."""
        from glue_ray_magics.backends.kubernetes.preview import manifest_text

        print(manifest_text(settings), end="")

    return {"kubernetes_manifest": kubernetes_manifest}
