"""The in-memory back end: a session is only its kernel's memory, with no cluster behind it.

The agent, the session kernel and the link are the product's own, so everything but Ray behaves as
on any back end. It takes the local back end's place in kernels that are given `variables(...)`.
"""

import shlex
import sys

PYTHON_VARIABLE = "TEST_MEMORY_PYTHON"

_CONFIGURATION = """
from glue_ray_magics.backends import local
from tests.support.memory.backend import MemoryBackend

local.LocalBackend = MemoryBackend
"""


def variables(folder):
    """They name an IPython profile in `folder`, so they reach nbconvert's kernels too."""
    profile = folder / "profile_default"
    profile.mkdir()
    (profile / "ipython_kernel_config.py").write_text(_CONFIGURATION)
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {__name__} "$@"\n')
    python.chmod(0o755)
    return {"IPYTHONDIR": str(folder), PYTHON_VARIABLE: str(python)}
