"""`%push`, `%pull`, `%upload` and `%download`."""

from __future__ import annotations

import functools
import keyword
import os
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from glue_ray_magics.common.redact import redact
from glue_ray_magics.link import transfer_calls as calls
from glue_ray_magics.link.calls import Caller
from glue_ray_magics.link.errors import SettingError
from glue_ray_magics.notebook import native_lines
from glue_ray_magics.notebook.cells.cell_reader import split_arguments
from glue_ray_magics.notebook.files.transfer_client import Transfer
from glue_ray_magics.notebook.files.transfer_progress import Progress
from glue_ray_magics.transfer.chunks import format_size

_HERE = "in the notebook's own kernel"
_MOST_NAMED = 5


class Host(Protocol):
    """What these magics need of the controller."""

    @property
    def namespace(self) -> dict[str, Any]: ...

    def caller(self) -> Caller:
        """Starts a session if there is none."""


def transfer_magics(host: Host) -> dict[str, Callable[[str], None]]:
    def push(argument: str) -> None:
        """Copy variables from the notebook's own kernel to the session: %push NAME..."""
        _push(host, _names("%push", argument, host.namespace))

    def pull(argument: str) -> None:
        """Copy variables from the session to the notebook's own kernel: %pull NAME..."""
        _pull(host, _names("%pull", argument, host.namespace))

    def upload(argument: str) -> None:
        """Copy a file or folder to the session: %upload PATH [DEST]"""
        _upload(host, *_paths("%upload", argument, host.namespace))

    def download(argument: str) -> None:
        """Copy a file or folder from the session: %download PATH [DEST]"""
        _download(host, *_paths("%download", argument, host.namespace))

    return {"push": push, "pull": pull, "upload": upload, "download": download}


def _push(host: Host, names: list[str]) -> None:
    from glue_ray_magics.transfer.values import offer_values, require_names

    require_names(host.namespace, names, _HERE)  # before a session is started for nothing
    caller = host.caller()
    theirs = functools.partial(calls.VERSIONS.ask, caller, {})
    offer, source = offer_values(host.namespace, names, theirs, _HERE)
    shown = ", ".join(names)
    with Transfer(caller) as transfer, Progress(f"Pushing {shown}", source.size) as progress:
        calls.PUSH.ask(caller, {"id": transfer.id, "offer": offer})
        transfer.send(source, progress.advance)
        progress.finish(f"Pushed {shown} ({format_size(source.size)}).")


def _pull(host: Host, names: list[str]) -> None:
    from glue_ray_magics.common.versions import library_versions
    from glue_ray_magics.transfer.values import ValueReceiver

    shown = ", ".join(names)
    caller = host.caller()
    with Transfer(caller) as transfer:
        asked = calls.PullArguments(id=transfer.id, names=names, versions=library_versions())
        offer = calls.PULL.ask(caller, asked)
        receiver = ValueReceiver({**offer, "names": names}, host.namespace)
        size = receiver.sink.size
        try:
            with Progress(f"Pulling {shown}", size) as progress:
                transfer.receive(receiver.sink, progress.advance)
                with native_lines.without_routine_ones():
                    receiver.commit()
                progress.finish(f"Pulled {shown} ({format_size(size)}).")
        finally:
            receiver.discard()


def _upload(host: Host, path: str, destination: str) -> None:
    from glue_ray_magics.transfer.file_trees import offer_tree

    top = Path(path).expanduser()
    offer, source = offer_tree(top, "on this machine")
    name = os.path.basename(os.path.abspath(top))
    caller = host.caller()
    with Transfer(caller) as transfer, Progress(f"Uploading {path}", source.size) as progress:
        asked = calls.UploadArguments(
            id=transfer.id, offer=offer, name=name, destination=destination
        )
        answer = calls.UPLOAD.ask(caller, asked)
        if answer["is_there"]:
            progress.finish(f"The session already sees this very {answer['path']}.")
            return
        transfer.send(source, progress.advance)
        progress.finish(f"Uploaded {path} to {answer['path']} on the session {_contents(offer)}")


def _download(host: Host, path: str, destination: str) -> None:
    from glue_ray_magics.transfer.file_trees import TreeReceiver, choose_destination, is_already_at

    caller = host.caller()
    with Transfer(caller) as transfer:
        offer = calls.DOWNLOAD.ask(caller, {"id": transfer.id, "path": path})
        # Named after what the user typed, and never by the session.
        target = choose_destination(offer, os.path.basename(os.path.normpath(path)), destination)
        if is_already_at(offer, target):
            Progress("", 0).finish(f"The notebook already sees this very {target}.")
            return
        receiver = TreeReceiver(offer["entries"], target)
        try:
            with Progress(f"Downloading {path}", receiver.sink.size) as progress:
                transfer.receive(receiver.sink, progress.advance)
                receiver.commit()
                progress.finish(f"Downloaded {path} to {target} {_contents(offer)}")
        finally:
            receiver.discard()


def _contents(offer: calls.TreeOffer) -> str:
    from glue_ray_magics.transfer.file_trees import Entry

    entries = [Entry(*entry) for entry in offer["entries"]]
    files = sum(not entry.is_folder for entry in entries)
    count = f"{files:,} file{'s' * (files != 1)}, " if entries[0].is_folder else ""
    text = f"({count}{format_size(sum(entry.size for entry in entries))})."
    if skipped := offer["skipped"]:
        more = f" and {len(skipped) - _MOST_NAMED} more" if len(skipped) > _MOST_NAMED else ""
        text += f" Left out, as neither file nor folder: {', '.join(skipped[:_MOST_NAMED])}{more}."
    return text


def _names(magic: str, argument: str, namespace: dict[str, Any]) -> list[str]:
    words = " ".join(split_arguments(argument, namespace)).replace(",", " ").split()
    # Python stores names in this form, whichever way they were typed.
    names = list(dict.fromkeys(unicodedata.normalize("NFKC", word) for word in words))
    if not names:
        raise SettingError(f"{magic} needs the names of variables, as in `{magic} frame scores`.")
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise SettingError(
                f"{magic} takes the names of variables, and {redact(name)!r} is not one. "
                "Assign the value to a name first."
            )
    return names


def _paths(magic: str, argument: str, namespace: dict[str, Any]) -> tuple[str, str]:
    words = split_arguments(argument, namespace)
    if len(words) not in (1, 2) or not words[0] or any("\0" in word for word in words):
        raise SettingError(
            f"{magic} takes a path and perhaps a destination: {magic} PATH [DEST]. "
            "Put a path with spaces in quotes."
        )
    if url := next((word for word in words if "://" in word), None):
        raise SettingError(
            f"{magic} copies between this machine and the session, and {redact(url)} is a URL. "
            "Read or write it from a cell."
        )
    return words[0], words[1] if len(words) == 2 else ""
