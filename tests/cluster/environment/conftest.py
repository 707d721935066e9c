import itertools
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from glue_ray_magics.cluster import environment
from glue_ray_magics.cluster.environment.pip_internals import bundled_pip
from tests.cluster.environment.index import Index, put_installed

RAY_NEEDS = [
    "wire>=2,<3",
    'frames; extra == "data"',
    'boards; extra == "train"',
    'boards; extra == "tune"',
    'webserver; extra == "air"',
]


class Machine:
    """A user's home and index, and a small base environment with a Ray of its own."""

    def __init__(self, folder, index):
        self.folder = folder
        self.index = index
        self.base = folder / "base" / "site-packages"
        self.base_paths = [self.base]
        self.cache = folder / "home" / ".cache" / "glue-ray" / "packages"
        self.variables = {"PIP_INDEX_URL": index.url}
        self.reports = []
        self._numbers = itertools.count()
        self.has("ray", "2.50.0", requires=RAY_NEEDS, extras=["data", "train", "tune", "air"])
        for name, version in (("wire", "2.0"), ("frames", "1.0"), ("boards", "1.0")):
            self.has(name, version)

    def has(self, name, version, **details):
        put_installed(self.base, name, version, **details)

    def build(self, *requirements, cancelled=None, **options):
        return environment.build_environment(
            [str(requirement) for requirement in requirements],
            layer=self.folder / f"layer {next(self._numbers)}",
            variables=self.variables,
            report=self.reports.append,
            cancelled=cancelled or threading.Event(),
            **options,
        )

    def run(self, built, *command):
        variables = {**os.environ, **self.variables, **built.variables}
        return subprocess.run(
            command, env=variables, cwd=self.folder, text=True, capture_output=True
        )

    def says(self, built, code):
        done = self.run(built, built.python, "-c", code)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def version(self, built, module):
        return self.says(built, f"import {module}; print({module}.VERSION)")

    def cached_sets(self):
        return sorted(os.listdir(self.cache)) if self.cache.exists() else []


def added_by(built):
    """The packages that were installed for this environment."""
    return sorted(info.stem for site in built.site_paths[1:] for info in site.glob("*.dist-info"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path: path.read_bytes() for path in files if path.suffix != ".pyc"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    folder = tmp_path / "café files"
    (folder / "home").mkdir(parents=True)
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "XDG_", "GLUE_RAY_", "SSL_", "TF_")) or name.endswith(
            ("_CA_BUNDLE", "_PROXY", "_proxy")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder / "home"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.chdir(folder)
    index = Index(tmp_path / "index")
    made = Machine(folder, index)
    monkeypatch.setattr(environment, "base_paths", lambda: made.base_paths)
    yield made
    index.close()


@pytest.fixture(scope="session")
def _unpacked_pip(tmp_path_factory):
    """Run from its wheel, pip is compiled anew each time."""
    if bundled_pip() is None:
        pytest.skip("this Python was built without ensurepip")
    site = tmp_path_factory.mktemp("pip") / "site-packages"
    shutil.unpack_archive(bundled_pip(), site, "zip")
    return site


@pytest.fixture
def real_pip(machine, _unpacked_pip):
    machine.base_paths.append(_unpacked_pip)


@pytest.fixture(params=["uv", pytest.param("pip", marks=pytest.mark.full)])
def either_installer(request, machine):
    machine.variables["GLUE_RAY_INSTALLER"] = request.param
    if request.param == "pip":
        request.getfixturevalue("real_pip")
