"""The calls by which values and files move, with their arguments and answers.

The notebook kernel asks, and the session kernel answers.

    To the session:    PUSH, UPLOAD or UPDATE_FOLDER, then PUT_CHUNK for each chunk, then COMMIT
    From the session:  PULL or DOWNLOAD, then GET_CHUNK for each chunk, then CLOSE
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Optional, TypedDict, Union, final

from glue_ray_magics.common.wire_name import WireName
from glue_ray_magics.link.calls import Call, Method, NoArguments

# Of Python and of libraries, by name.
Versions = dict[str, str]
# The fields of `transfer.file_trees.Entry`. It arrives as a list.
ListedFile = tuple[str, int, int, int]


class ValuesOffer(TypedDict):
    """What the sender of variables says before their bytes."""

    names: list[str]
    sizes: list[int]  # of the pickle, and then of each buffer that was kept out of it
    versions: Versions  # the sender's


class TreeOffer(TypedDict):
    """What the sender of a file or folder says before its bytes."""

    entries: Sequence[ListedFile]  # the top first
    skipped: list[str]  # the names of what is neither file nor folder
    identity: list[str | int] | None  # the same on both sides only for the very same file


class TransferId(TypedDict):
    """The notebook names each transfer, so that a call which is sent again finds the same one."""

    id: str


class PushArguments(TransferId):
    """Opens a `%push`."""

    offer: ValuesOffer


class PullArguments(TransferId):
    """Opens a `%pull`."""

    names: list[str]
    versions: Versions  # the notebook kernel's


class UploadArguments(TransferId):
    """Opens an `%upload`."""

    offer: TreeOffer
    name: str  # of the file or folder
    destination: str  # as typed, and perhaps empty


class UploadAnswer(TypedDict):
    """Where an upload goes. If the session already sees that very file, nothing is sent."""

    path: str
    is_there: bool


class DownloadArguments(TransferId):
    """Opens a `%download`."""

    path: str


class GetChunkArguments(TransferId):
    """Asks for a chunk. The answer is its checksum, with its bytes as the one buffer."""

    chunk: int


class PutChunkArguments(TransferId):
    """Describes the call's one buffer. The answer is false if that must be sent again."""

    chunk: int
    checksum: int


class Opened(TypedDict):
    """The answer to an opening call that has nothing to tell."""


class Area(WireName):
    """The two folders of a session that follow the notebook's settings."""

    WORKING_DIR = "working_dir"  # where cells and workers run
    MODULES = "modules"  # only imported from


class CompareArguments(TypedDict):
    """The files that an area is to hold. The answer names those that must be sent."""

    area: str
    is_local: bool  # whether the session is on the notebook's machine
    digests: dict[str, str]


@final
class CopyArguments(TransferId):
    """Opens the transfer of the files that an area lacks."""

    area: str
    is_local: bool
    digests: dict[str, str] | None  # of all that it is to hold; None gives the area up
    entries: Sequence[ListedFile]


@final
class InPlaceArguments(TransferId):
    """Has a session on this machine work in the notebook's own folder. No chunk follows."""

    in_place: str
    changed: list[str]  # modules to reload


VERSIONS = Call[NoArguments, Versions](Method.VERSIONS)
PUSH = Call[PushArguments, Opened](Method.PUSH)
PULL = Call[PullArguments, ValuesOffer](Method.PULL)
UPLOAD = Call[UploadArguments, UploadAnswer](Method.UPLOAD)
DOWNLOAD = Call[DownloadArguments, TreeOffer](Method.DOWNLOAD)
PUT_CHUNK = Call[PutChunkArguments, bool](Method.PUT_CHUNK)
GET_CHUNK = Call[GetChunkArguments, int](Method.GET_CHUNK)
# After UPDATE_FOLDER, the answer is notices for the user.
COMMIT = Call[TransferId, Optional[list[str]]](Method.COMMIT)
CLOSE = Call[TransferId, None](Method.CLOSE)
COMPARE_FOLDER = Call[CompareArguments, list[str]](Method.COMPARE_FOLDER)
UPDATE_FOLDER = Call[Union[CopyArguments, InPlaceArguments], Opened](Method.UPDATE_FOLDER)
