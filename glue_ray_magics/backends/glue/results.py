"""Reads an ended statement, in any of Glue's reply shapes, as Jupyter outputs."""

from __future__ import annotations

import base64
import binascii
import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from glue_ray_magics.backends.glue.faults import AwsError
from glue_ray_magics.backends.glue.model import (
    Statement,
    StatementOutput,
    StatementState,
)
from glue_ray_magics.link.errors import ClusterError, GlueRayError

MAX_OBJECT_BYTES = 64 * 2**20

ReadObject = Callable[[str, int], bytes]

_ERROR_LINE = re.compile(r"(?:\w+\.)*(?P<name>[A-Z]\w*(?:\(\w+\))?)(?::\s*(?P<value>.*)|\s*)", re.S)
_ERROR_NAME = re.compile(r"Error|Exception|Interrupt|Exit")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass
class Failure:
    """The content of Jupyter's error message."""

    ename: str
    evalue: str
    traceback: list[str]

    @classmethod
    def plain(cls, name: str, value: str) -> Failure:
        return cls(name, value, [f"\x1b[31m{name}\x1b[0m: {value}"])

    @classmethod
    def of(cls, error: GlueRayError) -> Failure:
        return cls.plain(type(error).__name__, str(error))


@dataclass
class Result:
    """What a cell gave, for the channel to send as Jupyter messages."""

    stdout: str = ""
    stderr: str = ""
    value: dict[str, Any] = field(default_factory=dict)  # by MIME type
    failure: Failure | None = None


def read_result(statement: Statement, read_object: ReadObject) -> Result:
    state, output = statement["State"], statement.get("Output") or {}
    data = output.get("Data") or {}
    succeeded = state == StatementState.COMPLETED or (
        state == StatementState.AVAILABLE and output.get("Status") == "ok"
    )
    # A failed statement's fields are in S3 whatever its MIME type says.
    in_s3 = data.get("MimeType") == "text/uri-list" or state == StatementState.FAILED
    unread: list[str] = []

    def text(name: str) -> str:
        held = str(data.get(name) or "")
        if not (in_s3 and held.startswith("s3://")):
            return held
        try:
            content = read_object(held.strip(), MAX_OBJECT_BYTES + 1)
        except AwsError as fault:
            if name == "Result" or fault.code != "NoSuchKey":  # an empty stream may have no object
                unread.append(f"{held} cannot be read. {fault}")
            return ""
        if len(content) > MAX_OBJECT_BYTES:
            cut = f"[Cut at {MAX_OBJECT_BYTES} bytes. The whole is in {held}]\n"
            return cut if name == "Result" else f"{_decode(content[:-1])}\n{cut}"
        return _decode(content)

    with ThreadPoolExecutor() as pool:  # one round trip to S3 rather than three
        stdout, stderr, outcome = pool.map(text, ("StdOut", "StdErr", "Result"))
    result = Result(stdout or _as_line(data.get("TextPlain") or ""), stderr)
    if succeeded:
        result.value = _bundle(outcome) if in_s3 else _inline(outcome, data.get("MimeType"))
    else:
        result.failure = _failure(state, output, outcome, result.stderr)
    if unread and result.failure:
        result.failure.traceback.append(unread[0])
    elif unread:
        result.failure = Failure.of(ClusterError(f"The cell ran, but its output in {unread[0]}"))
    return result


def _decode(content: bytes) -> str:
    return content.decode("utf-8", "replace")


def _as_line(text: str) -> str:
    return text if not text or text.endswith("\n") else text + "\n"


def _bundle(text: str) -> dict[str, Any]:
    try:
        bundle = json.loads(text or "{}")
    except ValueError:
        bundle = None
    if not isinstance(bundle, dict) or not all("/" in mime_type for mime_type in bundle):
        return {"text/plain": text}
    return {
        mime_type: content if isinstance(content, str) or _is_json(mime_type) else str(content)
        for mime_type, content in bundle.items()
    }


def _inline(text: str, declared: str | None) -> dict[str, Any]:
    if not text:
        return {}
    mime_type, *parameters = (part.strip() for part in (declared or "text/plain").split(";"))
    # Jupyter wants binary types in base64 too.
    binary = not (mime_type.startswith("text/") or mime_type.endswith("xml") or _is_json(mime_type))
    try:
        if "base64" in parameters and not binary:
            text = _decode(base64.b64decode(text))
        return {mime_type: json.loads(text) if _is_json(mime_type) else text}
    except (binascii.Error, ValueError):
        return {"text/plain": text}


def _is_json(mime_type: str) -> bool:
    return mime_type.endswith(("/json", "+json"))


def _failure(state: str, output: StatementOutput, reason: str, stderr: str) -> Failure:
    if output.get("ErrorName") or output.get("ErrorValue"):
        failure = Failure.plain(
            output.get("ErrorName") or "StatementFailed", output.get("ErrorValue") or ""
        )
        lines = [line.rstrip("\n") for line in output.get("Traceback") or ()]
        named = any(failure.ename in line for line in lines)
        failure.traceback = lines if named else lines + failure.traceback
        return failure
    if state == StatementState.CANCELLED:
        return Failure.plain("StatementCancelled", "The cell was cancelled on Glue.")
    named_error = _error_in(reason) or ("Traceback" in stderr and _error_in(stderr))
    failure = named_error or Failure.plain(
        "StatementFailed", reason.strip() or f"Glue ended the cell as {state}, without a reason."
    )
    if named_error and reason.strip():
        failure.traceback = reason.rstrip().split("\n")
    return failure


def _error_in(text: str) -> Failure | None:
    """The exception that ends a printed traceback, or that the text is."""
    lines = _COLOUR.sub("", text).strip().split("\n")
    # An exception's text may hold frames of its own (Ray's do), so search from the last heading.
    headings = [index for index, line in enumerate(lines) if line.startswith("Traceback (most")]
    for index in range(headings[-1] + 1 if headings else 0, len(lines)):
        match = _ERROR_LINE.fullmatch("\n".join(lines[index:]))
        if match and (headings or _ERROR_NAME.search(match["name"])):
            return Failure.plain(match["name"], match["value"] or "")
    return None
