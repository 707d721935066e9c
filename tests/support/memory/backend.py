"""The in-memory back end's part in the notebook kernel."""

import os
import sys
from unittest.mock import patch

from glue_ray_magics.backends.local import LocalBackend
from tests.support.memory import PYTHON_VARIABLE


class MemoryBackend(LocalBackend):
    """Starts its agent through `__main__.py`, which leaves Ray out."""

    def start(self, spec, listener):
        with patch.object(sys, "executable", os.environ[PYTHON_VARIABLE]):
            return super().start(spec, listener)
