import pytest

from tests.support.leftovers import Traces
from tests.support.notebook import Notebook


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
