import os

import pytest

from glue_ray_magics.backends.glue import api, statements
from glue_ray_magics.settings.settings import Settings
from tests.backends.glue.driver import Driver
from tests.backends.glue.standin import running_glue


@pytest.fixture(scope="package")
def aws(tmp_path_factory):
    with running_glue(tmp_path_factory.mktemp("aws")) as environment:
        yield environment


@pytest.fixture
def glue(aws, monkeypatch):
    """The stand-in with no sessions, and this process's environment pointing at it alone."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "GLUE_")):
            monkeypatch.delenv(name)
    for name, value in aws.items():
        monkeypatch.setenv(name, value)
    yield aws.glue
    aws.glue.reset()


@pytest.fixture
def settings(glue):
    return Settings()


@pytest.fixture
def driver(settings, monkeypatch):
    for module in (api, statements):
        monkeypatch.setattr(module, "retry_pause", lambda failures: 0.01)
    driver = Driver(settings)
    yield driver
    if driver.channel:
        driver.channel.detach()
