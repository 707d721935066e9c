"""The session kernel's end of `%push`, `%pull`, `%upload`, `%download` and `%working_dir`.

To the session:    an opening call, "transfer.put" for each chunk, "transfer.commit"
From the session:  an opening call, "transfer.get" for each chunk, "transfer.close"
"""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glue_ray_magics.cluster.kernel.transfers.open_transfers import Opening, OpenTransfers
from glue_ray_magics.link.calls import Answer, Handler
from glue_ray_magics.link.frames import Bytes

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from glue_ray_magics.cluster.kernel.transfers.session_folders import SessionFolders

Arguments = dict[str, Any]
_HERE = "on the session"


def handlers(shell: InteractiveShell) -> dict[str, Handler]:
    return _Service(shell).handlers()


class _Service:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._home = Path(os.getcwd())
        self._transfers = OpenTransfers()
        atexit.register(self._transfers.close_all)

    def handlers(self) -> dict[str, Handler]:
        return {
            "transfer.versions": _plain(self._versions),
            "transfer.push": self._opening(self._push),
            "transfer.pull": self._opening(self._pull),
            "transfer.upload": self._opening(self._upload),
            "transfer.download": self._opening(self._download),
            "transfer.put": self._put,
            "transfer.get": self._get,
            "transfer.commit": _plain(lambda given: self._transfers.commit(given["id"])),
            "transfer.close": _plain(lambda given: self._transfers.close(given["id"])),
            "folders.compare": _plain(lambda given: self._folders.compare(given)),
            "folders.update": self._opening(lambda given: self._folders.open_update(given)),
        }

    @functools.cached_property
    def _folders(self) -> SessionFolders:
        from glue_ray_magics.cluster.kernel.transfers.session_folders import SessionFolders

        return SessionFolders(self._home, self._shell.user_ns)

    def _opening(self, begin: Callable[[Arguments], Opening]) -> Handler:
        return _plain(lambda given: self._transfers.open(given["id"], lambda: begin(given)))

    def _versions(self, given: Arguments) -> dict[str, str]:
        from glue_ray_magics.common.versions import library_versions

        return library_versions()

    def _push(self, given: Arguments) -> Opening:
        from glue_ray_magics.transfer.values import ValueReceiver

        return Opening({}, receiver=ValueReceiver(given["offer"], self._shell.user_ns))

    def _pull(self, given: Arguments) -> Opening:
        from glue_ray_magics.transfer.values import offer_values

        offer, source = offer_values(self._shell.user_ns, given["names"], given["versions"], _HERE)
        return Opening(offer, source=source)

    def _upload(self, given: Arguments) -> Opening:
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

    def _download(self, given: Arguments) -> Opening:
        from glue_ray_magics.transfer.file_trees import offer_tree

        offer, source = offer_tree(Path(given["path"]).expanduser(), _HERE)
        return Opening(offer, source=source)

    def _put(self, given: Arguments, buffers: Sequence[Bytes]) -> Answer:
        sink = self._transfers.sink(given["id"])
        return Answer(sink.write(given["chunk"], buffers[0], given["checksum"]))

    def _get(self, given: Arguments, buffers: Sequence[Bytes]) -> Answer:
        data, checksum = self._transfers.source(given["id"]).read(given["chunk"])
        return Answer(checksum, [data])


def _plain(answer: Callable[[Arguments], Any]) -> Handler:
    return lambda given, buffers: Answer(answer(given))
