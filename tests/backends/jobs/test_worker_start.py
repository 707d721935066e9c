"""The `sitecustomize` that goes to every node, in interpreters started the way Ray starts them."""

import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from glue_ray_magics.backends.jobs.source import source_archive
from glue_ray_magics.cluster.nodes.node_folder import PREFIX, STEPS_NEEDED, NodeFolder

pytestmark = pytest.mark.no_ray

LOOK = """
import json, os, sys
import pytest
print(json.dumps([getattr(pytest, "OURS", False), os.environ.get("KEY"), hasattr(sys, "image")]))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A head whose session has its own `pytest`, and whose image has its own hook."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = NodeFolder("prefix-")
    folder.create()
    Path(folder.layer_site, "pytest.py").write_text("OURS = True")
    folder.update({"is_head": True, "paths": [folder.layer_site], "variables": {"KEY": "secret"}})
    zipfile.ZipFile(io.BytesIO(source_archive())).extractall(tmp_path / "source")
    (tmp_path / "image").mkdir()
    (tmp_path / "image/sitecustomize.py").write_text("import sys; sys.image = True")
    return folder


def look(tmp_path, script, **variables):
    (tmp_path / script).write_text(LOOK)
    path = os.pathsep.join(str(tmp_path / name) for name in ("source", "image"))
    variables = {"PYTHONPATH": path, "TMPDIR": str(tmp_path), STEPS_NEEDED: "1", **variables}
    done = subprocess.run([sys.executable, tmp_path / script], env=variables, capture_output=True)
    assert done.stderr == b""
    return json.loads(done.stdout)


def test_a_worker_gets_the_packages_first_and_the_secrets(folder, tmp_path):
    assert look(tmp_path, "default_worker.py", **{PREFIX: "prefix-"}) == [True, "secret", True]


def test_a_workers_child_gets_the_packages_and_only_the_variables_it_was_given(folder, tmp_path):
    assert look(tmp_path, "child.py", **{PREFIX: "prefix-"}) == [True, None, True]


def test_other_processes_get_only_the_images_hook(folder, tmp_path):
    assert look(tmp_path, "default_worker.py") == [False, None, True]


def test_a_task_with_an_environment_of_its_own_keeps_that_first(folder, tmp_path):
    folder.update({"base": "/another/python"})
    assert look(tmp_path, "default_worker.py", **{PREFIX: "prefix-"})[0] is False


def test_a_link_in_the_place_of_the_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = NodeFolder("prefix-")
    folder.path.symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="someone else"):
        folder.create()
