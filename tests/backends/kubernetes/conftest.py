import pytest

from tests.backends.kubernetes import places


@pytest.fixture(scope="package")
def kubernetes(tmp_path_factory):
    with places.kubernetes(tmp_path_factory.mktemp("kubernetes")) as place:
        yield place


@pytest.fixture
def namespace(kubernetes):
    namespace = kubernetes.new_namespace()
    yield namespace
    namespace.clear()
