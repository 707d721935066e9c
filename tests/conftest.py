import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import memory
from tests.support.leftovers import Traces
from tests.support.notebook import Notebook

# As in a session. TensorFlow reads it once, so it must be set before any test module is imported.
os.environ["TF_USE_LEGACY_KERAS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.get_closest_marker("in_memory"):
        item.add_marker("no_ray")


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
def memory_variables(tmp_path_factory):
    """They give a kernel the in-memory back end."""
    return memory.variables(tmp_path_factory.mktemp("memory"))


@pytest.fixture(autouse=True)
def _in_memory(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("in_memory"):
            for name, value in request.getfixturevalue("memory_variables").items():
                patch.setenv(name, value)
        yield


@pytest.fixture(
    params=[
        pytest.param("memory", marks=pytest.mark.in_memory),
        pytest.param("local", marks=pytest.mark.full),
    ]
)
def either_backend(request):
    """Runs a test in memory for `make test`, and through real Ray for `make test-full`."""
    return request.param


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
