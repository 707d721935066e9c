import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.leftovers import Traces
from tests.support.notebook import Notebook

# As in a session. TensorFlow reads it once, so it must be set before any test module is imported.
os.environ["TF_USE_LEGACY_KERAS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_folders():
    """Keep the tests away from the developer's records, caches, history and settings."""
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("GLUE_RAY_") or name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
                patch.delenv(name)
        for name in ("XDG_STATE_HOME", "GLUE_RAY_CACHE_DIR", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, os.path.join(root, name.lower()))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's programs and data, beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the acceptance programs in ../shared are not here")
    return folder


@pytest.fixture
def notebook(tmp_path):
    """A `glue_ray` kernel in which nothing has run."""
    with Notebook(tmp_path) as notebook:
        yield notebook


@pytest.fixture
def traces(tmp_path):
    return Traces(tmp_path)


@pytest.fixture
def open_notebook(tmp_path, traces):
    """Opens kernels whose sessions have one node, and checks at the end that nothing is left."""
    opened = []

    def open_notebook(cwd=tmp_path, env=None, **options):
        variables = {"GLUE_RAY_NUMBER_OF_WORKERS": "1", **traces.variables, **(env or {})}
        opened.append(Notebook(cwd, variables, **options))
        return opened[-1]

    yield open_notebook
    traces.processes()
    for notebook in opened:
        notebook.close()
    if traces.records():
        traces.assert_gone(20)
