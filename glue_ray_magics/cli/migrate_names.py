"""Judges a dotted name that a notebook uses: by our tables, and then by the installed Ray."""

from __future__ import annotations

import functools
from importlib import metadata

from glue_ray_magics.cli.migrate_findings import Coverage, Problem
from glue_ray_magics.cli.migrate_source_names import Presence, look_up
from glue_ray_magics.legacy import names
from glue_ray_magics.legacy.patches import PATCHES

_SPARK = "is for Glue's Spark sessions, and this kernel runs Ray."
_ELSEWHERE = {
    "awsglue": f"awsglue {_SPARK} Read job arguments from os.environ, and data with ray.data.",
    "awsglueml": f"awsglueml {_SPARK}",
    "awsgluedq": f"awsgluedq {_SPARK}",
    "ray.workflow": "Ray removed Ray Workflows. Use tasks, under a scheduler such as Airflow.",
}
_CHANGED = {
    "pyspark": "A session has no Spark of its own. Install pyspark and Java, and start one.",
    "ray.data.range": 'Rows are now dicts: use row["id"] for the number.',
    "ray.data.range_tensor": 'Rows are now dicts: use row["data"] for the array.',
    "ray.data.from_numpy": 'Rows are now dicts: use row["data"] for the array.',
    "ray.data.read_text": 'Rows are now dicts: use row["text"] for the line.',
    "ray.data.read_binary_files": 'Rows are now dicts: use row["bytes"] for the content.',
    "ray.rllib": "RLlib has a new API stack by default, and its old settings may be refused.",
    **{
        f"ray.data.preprocessors.{name}": f"{name} now gives one column of vectors."
        for name in ("OneHotEncoder", "CountVectorizer", "HashingVectorizer", "FeatureHasher")
    },
}
_PROVIDED = {name: row.ours for row in names.TABLE if row.ours for name in (row.name, *row.also)}
# As `Class.member`, since a class can be imported from several modules.
_ADDED_MEMBERS = {
    *(member for row in names.TABLE if row.ours for _, member in row.places() if "." in member),
    *(patch.target for patch in PATCHES if patch.kind == "class method"),
}
_REMOVED_METHODS = {
    row.name.rpartition(".")[2]: row
    for row in names.TABLE
    if row.removed and "." in next(row.places())[1]
}


@functools.cache
def ray_version() -> str | None:
    try:
        return metadata.version("ray")
    except metadata.PackageNotFoundError:
        return None


def removed_method(name: str) -> Problem | None:
    """For an attribute of any object: these names are Ray's alone."""
    row = _REMOVED_METHODS.get(name)
    return Problem(row.error_message()) if row else None


def judge_name(name: str, coverage: Coverage, *, runs_here: bool) -> Problem | None:
    """`runs_here` says that the session will have the Ray that is installed here."""
    parts = name.split(".")
    prefixes = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
    for prefix in prefixes:
        if row := names.removed(prefix):
            return Problem(row.error_message())
        if prefix in _ELSEWHERE:
            return Problem(_ELSEWHERE[prefix])
    if parts[0] == "ray" and len(parts) > 1:
        presence = _presence(prefixes, coverage)
        if presence is Presence.UNKNOWN:
            coverage.skip(name)
        else:
            coverage.ray_names.add(name)
        if presence is Presence.MISSING:
            message = f"Ray {ray_version()} has no {name}, and glue-ray-magics does not provide it."
            return Problem(message, stops=runs_here)
    return next((Problem(_CHANGED[each], False) for each in prefixes if each in _CHANGED), None)


def _presence(prefixes: list[str], coverage: Coverage) -> Presence:
    name = prefixes[0]
    if old := next((each for each in prefixes if each in _PROVIDED), None):
        ours = _PROVIDED[old].replace(":", ".")
        presence = look_up(f"glue_ray_magics.legacy.{ours}{name.removeprefix(old)}")
        if presence is not Presence.MISSING and old not in coverage.old_names:
            coverage.old_names.append(old)
        return presence
    if name in names.PROVIDING_MODULES or ".".join(name.split(".")[-2:]) in _ADDED_MEMBERS:
        return Presence.FOUND
    return look_up(name)
