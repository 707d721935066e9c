"""Whole files on the session's disk or at an s3:// URL. A reader never sees half of one."""

from __future__ import annotations

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Callable

from glue_ray_magics.train.core.messages import S3


def write_atomically(path: str | Path, write: Callable[[Any], Any]) -> None:
    if str(path).startswith(S3):
        with tempfile.TemporaryFile() as file, _s3(str(path)) as (client, bucket, key):
            write(file)
            file.seek(0)
            client.upload_fileobj(file, bucket, key)  # S3 shows an object only once it is complete.
        return
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as stream:
            write(stream)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(path: str) -> Iterator[IO[bytes]]:
    if not path.startswith(S3):
        with open(path, "rb") as stream:
            yield stream
        return
    with tempfile.TemporaryFile() as file:
        with _s3(path) as (client, bucket, key):
            client.download_fileobj(bucket, key, file)
        file.seek(0)
        yield file


def starting_with(prefix: str) -> list[str]:
    """The URLs of the objects whose own begin with this."""
    with _s3(prefix) as (client, bucket, key):
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
        return [
            f"{S3}{bucket}/{item['Key']}" for page in pages for item in page.get("Contents", ())
        ]


def exists(path: str) -> bool:
    if not path.startswith(S3):
        return os.path.exists(path)
    return any(url == path or url.startswith(f"{path}/") for url in starting_with(path))


def remove(path: str) -> None:
    if not path.startswith(S3):
        Path(path).unlink(missing_ok=True)
        return
    with _s3(path) as (client, bucket, key):
        client.delete_object(Bucket=bucket, Key=key)


@contextlib.contextmanager
def _s3(url: str) -> Iterator[tuple[Any, str, str]]:
    """A client with the session's credentials. Its errors become `OSError`, as a disk's are."""
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise OSError(f"{url} needs boto3. Add it with %additional_python_modules") from None
    bucket, _, key = url.removeprefix(S3).partition("/")
    try:
        yield boto3.Session().client("s3"), bucket, key
    except (BotoCoreError, ClientError, boto3.exceptions.Boto3Error) as error:
        raise OSError(f"{url}: {error}") from None
