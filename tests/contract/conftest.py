"""What every back end must do, checked on one warm session of each."""

import contextlib

import pytest

from tests.support.notebook import Notebook


def _place(name, folder):
    if name == "jobs":
        from tests.backends.jobs.cluster import running_cluster

        return running_cluster(folder)
    if name == "glue":
        from tests.backends.glue.standin import running_glue

        return running_glue(folder)
    return contextlib.nullcontext({})


@pytest.fixture(
    scope="package", params=["local", "glue", pytest.param("jobs", marks=pytest.mark.full)]
)
def backend(request):
    return request.param


@pytest.fixture(scope="package")
def _warm_notebook(backend, tmp_path_factory):
    with (
        _place(backend, tmp_path_factory.mktemp("place")) as variables,
        Notebook(tmp_path_factory.mktemp("notebook"), variables) as notebook,
    ):
        notebook.run("%number_of_workers 2\nimport os")
        yield notebook
        notebook.run("%stop_session")


@pytest.fixture
def session(_warm_notebook):
    """A notebook with a running two-node session, which other tests use too."""
    yield _warm_notebook
    _warm_notebook.forget_output()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Glue has no agent, so only the tests marked `on_glue` apply to it."""

    def applies(item):
        on_glue = getattr(item, "callspec", None) and item.callspec.params.get("backend") == "glue"
        return not on_glue or item.get_closest_marker("on_glue")

    items[:] = filter(applies, items)
