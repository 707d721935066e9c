import platform
import subprocess
import sys

import pytest

pytestmark = [
    pytest.mark.no_ray,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's."),
]

STEPS = """
import resource
from glue_ray_magics.common import allocator
allocator.keep_freed_memory()
def step():
    tensors = [b"x" * 2**22 for _ in range(8)]
step()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(10):
    step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


def page_faults():
    return int(subprocess.check_output([sys.executable, "-c", STEPS]))


def test_a_step_uses_the_memory_of_the_one_before_unless_the_user_has_tuned_glibc(monkeypatch):
    ours = page_faults()
    monkeypatch.setenv("MALLOC_ARENA_MAX", "8")
    assert 10 * ours < page_faults()
