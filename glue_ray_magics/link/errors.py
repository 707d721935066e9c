"""The errors that users see, and how they cross the link."""

from __future__ import annotations

from typing import Any, TypedDict


class GlueRayError(Exception):
    """A failure whose message names the cause and the next step."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback; our own frames would only hide the message.
        return error_lines(self)


class SettingError(GlueRayError):
    """A magic or setting was given something that it cannot take."""


class PackageError(GlueRayError):
    """Packages could not be installed."""


class SessionStartError(GlueRayError):
    """A session could not start."""


class SessionLostError(GlueRayError):
    """A session ended without being asked to."""


class OutOfReachError(SessionLostError):
    """A session could not be reached for too long, and may still be running."""


class NoSessionError(GlueRayError):
    """There is no such session."""


class ClusterError(GlueRayError):
    """A cluster or service cannot be reached, or refuses."""


class NotSupportedError(GlueRayError):
    """This back end does not offer the feature."""


class TransferError(GlueRayError):
    """A value or file could not be moved."""


class ResourceError(GlueRayError):
    """A request for CPUs, GPUs or memory can never be met."""


def error_lines(error: BaseException) -> list[str]:
    """What stands in for a traceback."""
    return [f"\x1b[31m{type(error).__name__}\x1b[0m: {error}"]


def error_content(error: BaseException) -> dict[str, Any]:
    """The content of a Jupyter error message."""
    return {"ename": type(error).__name__, "evalue": str(error), "traceback": error_lines(error)}


class ErrorDescription(TypedDict):
    """An error as it crosses to another process. Nothing is pickled."""

    name: str
    message: str


def describe_error(error: BaseException) -> ErrorDescription:
    """The error as plain data, for `rebuild_error` on the other side."""
    if isinstance(error, GlueRayError):
        return {"name": type(error).__name__, "message": str(error)}
    return {"name": "GlueRayError", "message": f"{type(error).__name__}: {error}"}


def rebuild_error(description: ErrorDescription) -> GlueRayError:
    known = {kind.__name__: kind for kind in GlueRayError.__subclasses__()}
    return known.get(description["name"], GlueRayError)(description["message"])
