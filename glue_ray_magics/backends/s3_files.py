"""Fetching a file from S3 with the notebook's own AWS identity."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from glue_ray_magics.common.redact import redact
from glue_ray_magics.link.errors import TransferError
from glue_ray_magics.transfer.chunks import MAX_TRANSFER_BYTES, format_size

if TYPE_CHECKING:
    from glue_ray_magics.settings.settings import Settings

_ADVICE = {
    "404": "there is no such object. Check the bucket and the key",
    "403": "access is denied, or there is no such object. Check that %profile may read it",
}


def download_object(
    url: str, settings: Settings, folder: Path, most_bytes: int = MAX_TRANSFER_BYTES
) -> Path:
    """Save `s3://bucket/key` in the folder, under the key's last part."""
    from boto3.exceptions import Boto3Error
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    from glue_ray_magics.backends.aws import aws_session

    bucket, _, key = url.removeprefix("s3://").partition("/")
    name = key.rpartition("/")[2]
    if not bucket or name in ("", ".", ".."):
        raise TransferError(f"{url} does not name a file. Write s3://BUCKET/KEY.")
    patience = Config(connect_timeout=4, retries={"total_max_attempts": 2, "mode": "standard"})
    try:
        folder.mkdir(parents=True, exist_ok=True)
        client = aws_session(settings).client("s3", config=patience)
        size = client.head_object(Bucket=bucket, Key=key)["ContentLength"]
        if size > most_bytes:
            raise TransferError(
                f"{url} has {format_size(size)}, and the limit is {format_size(most_bytes)}."
            )
        client.download_file(bucket, key, str(folder / name))
    except ClientError as error:
        reason = _ADVICE.get(error.response["Error"]["Code"], str(error))
        raise TransferError(f"Cannot download {url}: {redact(reason)}.") from error
    except (BotoCoreError, Boto3Error, OSError) as error:
        raise TransferError(f"Cannot download {url}: {redact(str(error))}.") from error
    return folder / name
