"""What `migrate` reads in Ray's source, against what an import of it gives."""

import json
import subprocess
import sys

import pytest

from glue_ray_magics.cli.migrate_findings import Coverage
from glue_ray_magics.cli.migrate_names import judge_name
from glue_ray_magics.legacy import names

pytestmark = pytest.mark.no_ray

EXPORTED = """
import importlib, json
def is_stub(member):
    code = getattr(getattr(member, "fget", member), "__code__", None)
    return code and "DeprecationWarning" in code.co_names
from glue_ray_magics import legacy
legacy.install()
found = []
for name in ("ray", "ray.air", "ray.data", "ray.train", "ray.tune", "ray.util"):
    module = importlib.import_module(name)
    for attribute in set(module.__all__) & set(vars(module)):
        found.append(f"{name}.{attribute}")
        if isinstance(value := vars(module)[attribute], type):
            members = [k for k, v in vars(value).items() if k[0] != "_" and not is_stub(v)]
            found += [f"{name}.{attribute}.{each}" for each in members]
print(json.dumps(found))
"""


def refused(candidates):
    problems = {name: judge_name(name, Coverage(), runs_here=True) for name in candidates}
    return {name: each.message for name, each in problems.items() if each and each.stops}


def test_every_old_name_that_a_session_provides_passes():
    assert refused(name for row in names.TABLE if row.ours for name in (row.name, *row.also)) == {}


@pytest.mark.full
def test_what_ray_exports_passes():
    exported = json.loads(subprocess.check_output([sys.executable, "-c", EXPORTED]))
    assert len(exported) > 500
    assert refused(name for name in exported if not names.removed(name)) == {}
