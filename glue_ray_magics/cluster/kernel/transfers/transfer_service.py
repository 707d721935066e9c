"""The session kernel's end of `%push`, `%pull`, `%upload`, `%download` and `%working_dir`.

The calls are listed in link/transfer_calls.py.
"""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from glue_ray_magics.cluster.kernel.transfers.open_transfers import Opening, OpenTransfers
from glue_ray_magics.common.versions import library_versions
from glue_ray_magics.link import transfer_calls as calls
from glue_ray_magics.link.calls import Call, Handlers
from glue_ray_magics.link.frames import Bytes

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from glue_ray_magics.cluster.kernel.transfers.session_folders import SessionFolders

A = TypeVar("A", bound=calls.TransferId)
R = TypeVar("R")
_HERE = "on the session"


def handlers(shell: InteractiveShell) -> Handlers:
    return _Service(shell).handlers()


class _Service:
    """The handlers. They import late, so that a session without transfers starts sooner."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._home = Path(os.getcwd())
        self._transfers = OpenTransfers()
        atexit.register(self._transfers.close_all)

    def handlers(self) -> Handlers:
        transfers = self._transfers
        return {
            **calls.VERSIONS.answered_by(lambda given: library_versions()),
            **self._opens(calls.PUSH, self._push),
            **self._opens(calls.PULL, self._pull),
            **self._opens(calls.UPLOAD, self._upload),
            **self._opens(calls.DOWNLOAD, self._download),
            **calls.PUT_CHUNK.answered_with_buffers_by(self._put),
            **calls.GET_CHUNK.answered_with_buffers_by(self._get),
            **calls.COMMIT.answered_by(lambda given: transfers.commit(given["id"])),
            **calls.CLOSE.answered_by(lambda given: transfers.close(given["id"])),
            **calls.COMPARE_FOLDER.answered_by(lambda given: self._folders.compare(given)),
            **self._opens(calls.UPDATE_FOLDER, lambda given: self._folders.open_update(given)),
        }

    @functools.cached_property
    def _folders(self) -> SessionFolders:
        from glue_ray_magics.cluster.kernel.transfers.session_folders import SessionFolders

        return SessionFolders(self._home, self._shell.user_ns)

    def _opens(self, call: Call[A, R], begin: Callable[[A], Opening[R]]) -> Handlers:
        """However often the call comes for a transfer, `begin` runs once."""
        transfers = self._transfers
        return call.answered_by(lambda given: transfers.open(given["id"], lambda: begin(given)))

    def _push(self, given: calls.PushArguments) -> Opening[calls.Opened]:
        from glue_ray_magics.transfer.values import ValueReceiver

        return Opening({}, receiver=ValueReceiver(given["offer"], self._shell.user_ns))

    def _pull(self, given: calls.PullArguments) -> Opening[calls.ValuesOffer]:
        from glue_ray_magics.transfer.values import offer_values

        names, theirs = given["names"], given["versions"]
        offer, source = offer_values(self._shell.user_ns, names, lambda: theirs, _HERE)
        return Opening(offer, source=source)

    def _upload(self, given: calls.UploadArguments) -> Opening[calls.UploadAnswer]:
        from glue_ray_magics.transfer.file_trees import (
            TreeReceiver,
            choose_destination,
            is_already_at,
        )

        offer = given["offer"]
        destination = choose_destination(offer, given["name"], given["destination"])
        if is_already_at(offer, destination):
            return Opening({"path": str(destination), "is_there": True})
        receiver = TreeReceiver(offer["entries"], destination)
        return Opening({"path": str(destination), "is_there": False}, receiver=receiver)

    def _download(self, given: calls.DownloadArguments) -> Opening[calls.TreeOffer]:
        from glue_ray_magics.transfer.file_trees import offer_tree

        offer, source = offer_tree(Path(given["path"]).expanduser(), _HERE)
        return Opening(offer, source=source)

    def _put(
        self, given: calls.PutChunkArguments, buffers: Sequence[Bytes]
    ) -> tuple[bool, Sequence[Bytes]]:
        sink = self._transfers.sink(given["id"])
        return sink.write(given["chunk"], buffers[0], given["checksum"]), ()

    def _get(
        self, given: calls.GetChunkArguments, buffers: Sequence[Bytes]
    ) -> tuple[int, Sequence[Bytes]]:
        data, checksum = self._transfers.source(given["id"]).read(given["chunk"])
        return checksum, [data]
