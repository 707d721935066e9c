"""What counts as a cell's change, and where it lands on a node with other folders."""

import importlib
import os
import sys

import pytest

from glue_ray_magics.common.surroundings import Surroundings

pytestmark = pytest.mark.no_ray


@pytest.fixture
def here(tmp_path, monkeypatch):
    for owner, name in ((sys, "path"), (sys, "meta_path")):
        monkeypatch.setattr(owner, name, list(getattr(owner, name)))
    for name in ("putenv", "unsetenv"):
        monkeypatch.setattr(os, name, getattr(os, name))
    monkeypatch.setenv("FROM_THE_START", "1")
    monkeypatch.chdir(tmp_path)
    yield Surroundings()
    sys.modules.pop("written", None)


def test_only_changed_variables_are_described(here, monkeypatch):
    monkeypatch.setenv("FROM_THE_START", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    here.take_variables({"PYTEST_CURRENT_TEST": None})
    assert here.variables() == {"EMPTY": ""}
    monkeypatch.delenv("FROM_THE_START")
    assert here.variables() == {"EMPTY": "", "FROM_THE_START": False}


@pytest.mark.parametrize(("folder", "counts"), [("site-packages", False), ("project", True)])
def test_what_an_installed_package_sets_on_import_does_not_count(here, tmp_path, folder, counts):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "written.py").write_text("import os\nos.environ['ON_IMPORT'] = '1'")
    sys.path.append(str(tmp_path / folder))
    importlib.import_module("written")
    described = here.variables()
    del os.environ["ON_IMPORT"]
    assert ("ON_IMPORT" in described) is counts


def test_a_node_without_the_sessions_folder_uses_its_copy(here, tmp_path):
    (tmp_path / "data").mkdir()
    home = str(tmp_path.parent / "only-on-the-head")
    here.take_home(home)
    here.take_path({f"{home}/second": 1, f"{home}/first": 2, "/last": 0})
    assert sys.path[:2] + sys.path[-1:] == [f"{tmp_path}/first", f"{tmp_path}/second", "/last"]
    assert here.path() == {f"{home}/first": 2, f"{home}/second": 1, "/last": 0}
    assert here.take_folder(f"{home}/data")
    assert (os.getcwd(), here.folder()) == (f"{tmp_path}/data", f"{home}/data")
    assert not here.take_folder(f"{home}/missing")
    assert os.getcwd() == str(tmp_path)


def test_an_edit_counts_once_it_is_reloaded_and_the_folder_stays_known(here, tmp_path):
    file = tmp_path / "lib" / "written.py"
    file.parent.mkdir()
    file.write_text("value = 1")
    sys.path.insert(0, str(file.parent))
    module = importlib.import_module("written")
    here.modules.look()
    file.write_text("value = 22")
    here.modules.expect_reloads()
    here.modules.look()
    assert not here.modules.reloads
    importlib.reload(module)
    del sys.path[0]
    here.modules.look()
    assert here.modules.reloads == {"written": 1}
    assert here.path() == {str(file.parent): 0}
