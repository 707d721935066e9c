"""The packages that Glue's Ray sessions had without being asked, beside Ray itself.

AWS lists those of Ray jobs. Its sample notebooks show that sessions also had the first two.
"""

from __future__ import annotations

from typing import NamedTuple


class GluePackage(NamedTuple):
    """What to install for an import. The session kernel does it, and `migrate` foretells it."""

    requirement: str
    # It cannot be imported beside a version of this package that it does not admit.
    bound_to: str | None = None
    # What to install in that case, if part of it can do without, and the variables it then needs.
    reduced: tuple[str, dict[str, str]] | None = None


# By the name that is imported, and in the order of installing: the first ones are particular about
# the versions of the later ones. The extras choose releases that suit the session's Ray.
GLUE_PACKAGES = {
    "awswrangler": GluePackage(
        "awswrangler[modin,ray]",
        "pandas",
        # It takes to Ray wherever that is installed, and some of its calls then fail without Modin.
        reduced=("awswrangler", {"WR_ENGINE": "python"}),
    ),
    "modin": GluePackage("modin[ray]", "pandas"),
    "boto3": GluePackage("boto3"),
    "botocore": GluePackage("boto3"),
    "pandas": GluePackage("pandas"),
    "pyarrow": GluePackage("pyarrow"),
    "numpy": GluePackage("numpy"),
    "fsspec": GluePackage("fsspec"),
}
