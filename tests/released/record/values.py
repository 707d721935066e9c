"""What `%push` and `%pull` send for arrays, and for pandas objects bound for another pandas."""

import json

from glue_ray_magics.link.values import offer_values
from tests.released import examples


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


def write_transfer(path, values):
    """The offer that opens a transfer, and beside it the one chunk that follows."""
    offer, source = offer_values(values, list(values), examples.FAR_END, "here")
    assert source.chunk_count == 1
    write_json(path.with_suffix(".offer.json"), offer)
    path.with_suffix(".chunk").write_bytes(source.read(0)[0])


def record(folder):
    write_transfer(folder / "arrays", examples.arrays())
    write_transfer(folder / "pandas", examples.pandas_objects())
