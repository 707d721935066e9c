"""A Spark frame as a Ray dataset, by way of Parquet files, so that no process holds all of it."""

from __future__ import annotations

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from glue_ray_magics.train.data.shards import require_columns
from glue_ray_magics.train.errors import DataError


def is_spark_frame(value: Any) -> bool:
    return type(value).__module__.startswith("pyspark.")


@contextlib.contextmanager
def as_ray_dataset(
    frame: Any, names: list[str], directory: str | None, compression: str | None
) -> Iterator[Any]:
    """The named columns. Their files are deleted afterwards."""
    import pyarrow.fs
    import ray.data

    if not is_spark_frame(frame):
        raise DataError(f"A Spark DataFrame is needed here, not a {type(frame).__name__}.")
    frame = frame.to_spark() if hasattr(type(frame), "to_spark") else frame
    require_columns(names, frame.columns)
    is_local = frame.sparkSession.conf.get("spark.master", "").startswith("local")
    if directory is None and not is_local:
        raise DataError(
            "Spark runs on other machines, so pass fs_directory: a place that both Spark and Ray "
            "can reach, such as s3://bucket/prefix or a shared folder."
        )
    root = tempfile.gettempdir() if directory is None else os.fspath(directory)
    root = root if "://" in root else f"file://{os.path.abspath(root)}"
    target = f"{root.rstrip('/')}/glue-ray-{uuid.uuid4().hex}"
    # Hadoop's names for S3 mean nothing to Arrow.
    url = target.replace("s3a://", "s3://", 1).replace("s3n://", "s3://", 1)
    if url.startswith("file://"):
        filesystem, path = pyarrow.fs.LocalFileSystem(), url.removeprefix("file://")
    else:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(url)
    try:
        frame.select(*(_plain_column(frame, name) for name in names)).write.parquet(
            target, compression=compression
        )
        listed = filesystem.get_file_info(pyarrow.fs.FileSelector(path))
        parts = sorted(info.path for info in listed if info.path.endswith(".parquet"))
        if directory is None and _has_other_machines():
            # The scheme pins the reading to the driver's node, the only one that has the files.
            yield ray.data.read_parquet([f"local://{part}" for part in parts])
        else:
            yield ray.data.read_parquet(parts, filesystem=filesystem)
    finally:
        with contextlib.suppress(OSError):
            filesystem.delete_dir(path)


def _has_other_machines() -> bool:
    import ray

    nodes = ray.nodes() if ray.is_initialized() else []
    return len({node["NodeManagerAddress"] for node in nodes if node["Alive"]}) != 1


def _plain_column(frame: Any, name: str) -> Any:
    column = frame["`{}`".format(name.replace("`", "``"))]
    kind = type(frame.schema[name].dataType).__name__
    if kind == "VectorUDT":
        from pyspark.ml.functions import vector_to_array

        return vector_to_array(column).alias(name)
    return column.cast("double").alias(name) if kind == "DecimalType" else column
