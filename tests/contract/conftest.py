"""What every back end must do, checked on one warm session of each.

Tests of Ray itself are `not_on("memory")`. Slow tests of the agent and the session kernel are
`not_on("local")`: the in-memory back end runs that same code, and "jobs" runs it through real Ray.
"""

import contextlib

import pytest

from tests.support import memory
from tests.support.notebook import Notebook


def _place(name, folder):
    if name == "jobs":
        from tests.backends.jobs.cluster import running_cluster

        return running_cluster(folder)
    if name == "kubernetes":
        from tests.backends.kubernetes.places import running_kubernetes

        return running_kubernetes(folder)
    if name == "glue":
        from tests.backends.glue.standin import running_glue

        return running_glue(folder)
    return contextlib.nullcontext(memory.variables(folder) if name == "memory" else {})


@pytest.fixture(
    scope="package",
    params=[
        pytest.param("memory", marks=pytest.mark.no_ray),
        pytest.param("glue", marks=pytest.mark.no_ray),
        "local",
        pytest.param("jobs", marks=pytest.mark.full),
        pytest.param("kubernetes", marks=pytest.mark.full),
    ],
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


def _backend_of(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _is_named_by(marker, item):
    # Kubernetes is the jobs back end with another provider.
    names = {"kubernetes", "jobs"} if _backend_of(item) == "kubernetes" else {_backend_of(item)}
    return any(names & set(each.args) for each in item.iter_markers(marker))


def _applies(item):
    # Glue has no agent, so it lacks most features.
    if _backend_of(item) == "glue":
        return item.get_closest_marker("on_glue")
    return not _is_named_by("not_on", item)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_applies, items)
    for item in items:
        if _is_named_by("soak_on", item):
            item.add_marker("soak")
