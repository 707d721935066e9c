"""A private name of Ray's, IPython's or ipykernel's that has moved stops the work."""

import pkgutil
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from glue_ray_magics.cluster import ray_private
from glue_ray_magics.cluster.kernel import ipython_private
from glue_ray_magics.common.private_names import IPYKERNEL, IPYTHON, RAY, MovedNameError
from glue_ray_magics.notebook.kernel_hooks import KernelHooks


@pytest.mark.no_ray
@pytest.mark.parametrize(
    ("owner", "name", "use"),
    [
        ("ray._private.worker", "print_to_stdstream", ray_private.take_worker_output),
        ("ray.experimental.tqdm_ray", "_BarManager", ray_private.take_progress_bars),
        ("ray._private.worker:Worker", "check_connected", ray_private.on_every_use),
        (
            "ray.remote_function:RemoteFunction",
            "_remote",
            ray_private.adjust_submitted_runtime_envs,
        ),
        ("ray._raylet", "GcsClient", ray_private.Store),
        ("ray._private.node:Node", "start_api_server", lambda _: ray_private.RayNode(head=True)),
        (
            "ipykernel.kernelbase:Kernel",
            "_execute_sleep",
            ipython_private.skip_pause_before_replies,
        ),
    ],
)
def test_a_moved_name_is_an_error_that_names_good_versions(owner, name, use, monkeypatch):
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    with pytest.raises(MovedNameError, match=rf"has no \S*{name}, .* Use \w+ \d+\.\d+"):
        use(None)


@pytest.mark.no_ray
def test_a_renamed_variable_in_a_frame_that_we_read_is_an_error(monkeypatch):
    monkeypatch.setattr("ray._private.worker.wait", lambda renamed: None)
    with pytest.raises(
        MovedNameError, match=r"variable object_refs in ray\._private\.worker\.wait"
    ):
        ray_private.require_readable_frames()


@pytest.mark.no_ray
def test_the_notebook_kernel_checks_its_name_as_the_extension_loads():
    with pytest.raises(MovedNameError, match="_allow_stdin"):
        KernelHooks(SimpleNamespace())


@pytest.mark.no_ray
def test_only_a_release_from_before_a_name_may_lack_it(monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.9.3")
    assert not RAY.require_module("ray.gone", since=(2, 10))
    assert not RAY.require(object(), "gone", since=(2, 10))
    monkeypatch.setattr("ray.__version__", "2.10.0")
    assert RAY.require_module("ray.tune.tune", since=(2, 10))
    with pytest.raises(MovedNameError, match=r"Ray 2\.10\.0 has no ray\.gone"):
        RAY.require_module("ray.gone", since=(2, 10))
    with pytest.raises(MovedNameError, match=r"has no ray\.gone\.further"):
        RAY.find("ray.gone.further:name")


@pytest.mark.no_ray
def test_the_old_names_do_not_pass_over_a_moved_one():
    """In a process of its own, because the layer cannot be taken off again."""
    program = (
        "import ray.tune, glue_ray_magics.legacy as legacy\n"
        "del ray.tune.Trainable._report_class_trainable_checkpoint\n"
        "legacy.install()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(r"MovedNameError: .*_report_class_trainable_checkpoint", done.stderr)


@pytest.mark.no_ray
@pytest.mark.parametrize("project", [RAY, IPYKERNEL, IPYTHON], ids=lambda each: each.title)
def test_the_release_that_the_error_advises_is_a_locked_one(project):
    lock = (Path(__file__).parents[2] / "requirements" / "dev.txt").read_text()
    assert f"\n{project.package.lower()}=={project.known_good.split()[0]}." in lock


@pytest.mark.full
def test_a_session_on_such_a_ray_does_not_start_and_says_why(open_notebook, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "from glue_ray_magics.common.after_import import after_import\n"
        "after_import('ray._private.worker', lambda module: delattr(module, 'print_to_stdstream'))"
    )
    package = Path(ray_private.__file__).parents[2]
    notebook = open_notebook(env={"PYTHONPATH": f"{tmp_path / 'site'}:{package}"})
    failure = notebook.fail("print(1)")
    assert failure.ename == "SessionStartError"
    assert f"Use Ray {RAY.known_good}" in failure.evalue
