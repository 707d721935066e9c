import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import glue_ray_magics
from glue_ray_magics.cluster.environment import installer, pip_internals
from glue_ray_magics.link.errors import PackageError
from tests.cluster.environment.conftest import RAY_NEEDS, added_by, contents
from tests.cluster.environment.index import build_wheel

pytestmark = pytest.mark.no_ray

REPOSITORY = Path(glue_ray_magics.__file__).parent.parent
OLD_PYTHON = REPOSITORY / ".venvs/ray24/bin/python"


@pytest.fixture
def no_subprocess(monkeypatch):
    def forbid():
        monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("ran a subprocess"))

    return forbid


@pytest.mark.parametrize(
    "requirement",
    ["Wire>=2", "ray[ml]", "ray[air]", "ray[data,train]==2.50.*", "other; python_version < '3'"],
)
def test_what_is_there_costs_nothing(machine, no_subprocess, requirement):
    no_subprocess()
    built = machine.build(requirement)
    assert (added_by(built), machine.reports, machine.cached_sets()) == ([], [], [])


def test_a_session_keeps_its_release_of_this_package_through_an_upgrade(machine, monkeypatch):
    installed = machine.folder / "installed" / "glue_ray_magics"
    installed.mkdir(parents=True)
    (installed / "__init__.py").write_text("VERSION = 'as started'")
    monkeypatch.setattr(glue_ray_magics, "__file__", str(installed / "__init__.py"))
    machine.variables["PYTHONPATH"] = ""
    built = machine.build()
    (installed / "__init__.py").write_text("VERSION = 'upgraded'")
    assert machine.version(built, "glue_ray_magics") == "as started"


def test_only_what_the_base_lacks_is_installed(machine, either_installer):
    machine.has("old", "1.0")
    machine.index.add("kit", "1.0", requires=["wire", "old>=2", "bolt"], script=True)
    for name, version in (("wire", "2.9"), ("old", "2.0"), ("bolt", "1.0")):
        machine.index.add(name, version)
    before = contents(machine.base)

    built = machine.build("kit")

    assert added_by(built) == ["bolt-1.0", "kit-1.0", "old-2.0"]
    assert machine.says(built, "import old, wire; print(old.VERSION, wire.VERSION)") == "2.0 2.0"
    assert list(built.site_paths[1].glob("kit/__pycache__/*.pyc"))
    assert machine.run(built, "kit").stdout == f"1.0 {built.python.parent.parent}\n"
    assert contents(machine.base) == before
    assert machine.reports[0] == "Installing kit"


def test_a_second_session_uses_the_cache(machine, no_subprocess):
    machine.index.add("kit", "1.0")
    first = machine.build("kit >= 1", "wire")
    no_subprocess()
    assert machine.build("wire", "kit>=1").site_paths[1] == first.site_paths[1]


def test_a_changed_base_is_not_served_from_the_cache(machine):
    machine.has("bolt", "1.0")
    machine.index.add("kit", "1.0", requires=["bolt"])
    machine.index.add("bolt", "1.0")
    assert added_by(machine.build("kit")) == ["kit-1.0"]
    shutil.rmtree(machine.base / "bolt-1.0.dist-info")
    assert added_by(machine.build("kit")) == ["bolt-1.0", "kit-1.0"]


def test_a_missing_extra_is_installed_without_its_package(machine, either_installer):
    shutil.rmtree(machine.base / "boards-1.0.dist-info")
    for name, version in (("boards", "1.0"), ("webserver", "1.0"), ("ray", "2.60.0")):
        machine.index.add(name, version)
    assert added_by(machine.build("ray[air]")) == ["boards-1.0"]


def test_on_old_ray_ml_means_its_own_air_extra(machine):
    shutil.rmtree(machine.base / "ray-2.50.0.dist-info")
    machine.has("ray", "2.4.0", requires=RAY_NEEDS, extras=["data", "train", "tune", "air"])
    machine.index.add("webserver", "1.0")
    assert added_by(machine.build("ray[ml]")) == ["webserver-1.0"]


@pytest.mark.parametrize(
    ("requirement", "cause"),
    [
        ("ray==2.60.0", "the session runs Ray 2.50.0"),
        ("needy", "does not go with Ray 2.50.0"),
        ("wire==3.0", "Ray 2.50.0, which a session never changes, needs wire<3,>=2"),
    ],
)
def test_ray_never_changes(machine, either_installer, requirement, cause):
    machine.index.add("ray", "2.60.0")
    machine.index.add("wire", "3.0")
    machine.index.add("needy", "1.0", requires=["ray>=2.60"])
    with pytest.raises(PackageError, match=cause):
        machine.build(requirement)
    assert machine.cached_sets() == []


def test_a_wheel_of_another_ray_is_refused(machine):
    with pytest.raises(PackageError, match=r"Ray 2\.50\.0"):
        machine.build(build_wheel(machine.folder, "ray", "2.60.0"))


def test_a_pin_that_cannot_be_met_says_why(machine, either_installer):
    machine.index.add("kit", "1.0", requires=["bolt<2"])
    machine.index.add("bolt", "1.0")
    machine.index.add("bolt", "2.0")
    with pytest.raises(PackageError, match=r"(?s)Could not install kit, bolt==2.*bolt<2"):
        machine.build("kit", "bolt==2")


def test_hiding_a_version_that_another_package_needs_is_noted_every_time(machine):
    machine.has("report", "1.0", requires=["frames<2"])
    machine.index.add("frames", "2.0")
    note = "report 1.0 needs frames<2, and now has frames 2.0."
    assert machine.build("frames==2").notes == machine.build("frames==2").notes == [note]


def test_an_image_that_overrides_a_bound_is_left_as_it_is(machine):
    machine.has("strict", "1.0", requires=["frames<1"])
    machine.index.add("frames", "0.9")
    machine.index.add("kit", "1.0")
    assert added_by(machine.build("strict", "kit")) == ["kit-1.0"]


def test_odd_packages_in_the_base_do_not_stop_an_install(machine):
    (machine.base / "distro_thing-1.0ubuntu1.egg-info").write_text("Name: distro-thing\n")
    (machine.base / "~ip-1.0.dist-info").mkdir()
    (machine.base / "empty-1.0.dist-info").mkdir()
    (machine.base / "egg.egg-info").mkdir()
    (machine.base / "egg.egg-info/PKG-INFO").write_text("Name: egg\nVersion: 3.1\n")
    machine.has("sloppy", "1.0", requires=["wire (>=1.*, what)"])
    machine.index.add("kit", "1.0", requires=["egg>=3"])
    assert added_by(machine.build("kit", "sloppy")) == ["kit-1.0"]


@pytest.mark.parametrize(
    ("has", "asked", "added"),
    [
        ({}, "tensorflow==2.18.*", ["tensorflow-2.18.1", "tf_keras-2.18.0"]),
        ({}, "tensorflow==2.15.*", ["tensorflow-2.15.0"]),
        ({}, "tensorflow-cpu", ["tensorflow_cpu-2.18.1", "tf_keras-2.18.0"]),
        ({"tensorflow": "2.18.0"}, "tensorflow", ["tf_keras-2.18.0"]),
        ({"tensorflow": "2.18.0", "tf-keras": "2.18.0"}, "tensorflow", []),
        (
            {"tensorflow": "2.18.0", "tf-keras": "2.18.0"},
            "tensorflow>=2.19",
            ["tensorflow-2.19.0", "tf_keras-2.19.0"],
        ),
    ],
)
def test_tensorflow_brings_the_matching_keras(machine, has, asked, added):
    for name, version in has.items():
        machine.has(name, version)
    for version in ("2.15.0", "2.18.1", "2.19.0"):
        machine.index.add("tensorflow", version)
    machine.index.add("tensorflow-cpu", "2.18.1")
    for series in ("2.18", "2.19"):
        machine.index.add("tf-keras", f"{series}.0", requires=[f"tensorflow=={series}.*"])
    assert added_by(machine.build(asked)) == added


def offer_tensorflow_and_numpy(machine, has):
    machine.variables["TF_USE_LEGACY_KERAS"] = "0"
    for name, version in has.items():
        machine.has(name, version)
    for version in ("2.22.1", "2.23.0"):
        machine.index.add("tensorflow", version, requires=["numpy>=1.26"])
    for version in ("2.5.5", "2.6.0"):
        machine.index.add("numpy", version)
    machine.index.add("kit", "1.0", requires=["tensorflow<2.23"])
    machine.index.add("bolt", "1.0")


BROKEN_PAIR = {"tensorflow": "2.22.1", "numpy": "2.6.0"}


@pytest.mark.parametrize(
    ("has", "asked", "added"),
    [
        ({}, "tensorflow<2.23", ["numpy-2.5.5", "tensorflow-2.22.1"]),
        ({"numpy": "2.6.0"}, "tensorflow<2.23", ["numpy-2.5.5", "tensorflow-2.22.1"]),
        ({"numpy": "2.6.0"}, "kit", ["kit-1.0", "numpy-2.5.5", "tensorflow-2.22.1"]),
        ({"numpy": "2.4.0"}, "tensorflow<2.23", ["tensorflow-2.22.1"]),
        ({"numpy": "2.6.0"}, "tensorflow", ["tensorflow-2.23.0"]),
        (BROKEN_PAIR, "tensorflow", ["numpy-2.5.5"]),
        (BROKEN_PAIR, "tensorflow numpy", ["numpy-2.5.5"]),
        (BROKEN_PAIR, "tensorflow bolt", ["bolt-1.0", "numpy-2.5.5"]),
        (BROKEN_PAIR, "bolt", ["bolt-1.0"]),
    ],
)
def test_tensorflow_gets_a_numpy_that_it_can_import(machine, either_installer, has, asked, added):
    offer_tensorflow_and_numpy(machine, has)
    built = machine.build(*asked.split())
    assert (added_by(built), built.notes) == (added, [])


@pytest.mark.parametrize("has", [{}, BROKEN_PAIR])
def test_a_numpy_that_is_asked_for_stands_though_it_breaks_tensorflow(machine, has):
    offer_tensorflow_and_numpy(machine, has)
    built = machine.build("tensorflow<2.23", "numpy>=2.6")
    assert added_by(built) == ([] if has else ["numpy-2.6.0", "tensorflow-2.22.1"])
    assert built.notes == [
        "tensorflow 2.22.1 cannot be imported with numpy 2.6.0. Ask for numpy<2.6."
    ]


def test_keras_3_needs_no_tf_keras(machine):
    machine.has("tensorflow", "2.18.0")
    with pytest.raises(PackageError, match="%keras_version 3"):
        machine.build("tensorflow")
    machine.variables["TF_USE_LEGACY_KERAS"] = "0"
    assert added_by(machine.build("tensorflow")) == []


def test_a_wheel_is_cached_by_its_content_and_needs_no_index(machine):
    def build(folder, text):
        files = {"kit/text.py": f"VERSION = {text!r}"}
        wheel = build_wheel(machine.folder / folder, "kit", "1.0", requires=["wire"], files=files)
        return machine.build(wheel)

    first, moved, rebuilt = build("a", "one"), build("b", "one"), build("a", "two")
    assert first.site_paths[1] == moved.site_paths[1]
    assert machine.version(rebuilt, "kit.text") == "two"
    assert machine.index.requests == []


def test_a_wheel_with_extras(machine, either_installer):
    machine.index.add("bolt", "1.0")
    details = {"requires": ['bolt; extra == "more"'], "extras": ["more"]}
    wheel = build_wheel(machine.folder, "kit", "1.0", **details)
    assert added_by(machine.build(f"{wheel}[more]")) == ["bolt-1.0", "kit-1.0"]


@pytest.mark.parametrize("text", ["-e .", "kit\n--index-url x", "kit=1", "two words", "./no.whl"])
def test_what_is_no_requirement_is_refused(machine, no_subprocess, text):
    no_subprocess()
    with pytest.raises(PackageError, match=r"is not a|There is no"):
        machine.build(text)


def test_path_files_and_the_startup_module_work_with_either_way_in(machine):
    editable = machine.folder / "checkout"
    editable.mkdir()
    (editable / "draft.py").write_text("print('started')")
    (machine.base / "draft.pth").write_text(f"{editable}\n")
    machine.index.add("kit", "1.0", files={"kit.pth": "import os; os.environ['HOOKED'] = 'yes'\n"})
    built = machine.build("kit", startup_module="draft")
    code = "import os, kit, glue_ray_magics as g; print(os.environ['HOOKED'], g.__file__)"
    expected = ["started", f"yes {built.site_paths[0]}/glue_ray_magics/__init__.py"]

    assert machine.says(built, code).splitlines() == expected
    machine.variables["PYTHONPATH"] = os.pathsep.join(map(str, built.site_paths))
    assert machine.run(built, sys.executable, "-c", code).stdout.splitlines() == expected


def test_a_pin_also_goes_before_packages_on_pythonpath(machine):
    machine.index.add("frames", "2.0")
    machine.variables["PYTHONPATH"] = str(machine.base)
    assert machine.version(machine.build("frames==2"), "frames") == "2.0"


def test_with_no_installer_the_error_says_what_the_image_needs(machine, monkeypatch):
    machine.variables["PATH"] = str(machine.folder)
    monkeypatch.setattr(installer, "bundled_pip", lambda: None)
    with pytest.raises(PackageError, match=r"(?s)neither uv nor pip.*pip install 'kit>=2'"):
        machine.build("kit>=2", "wire")


def test_python_still_bundles_a_pip_with_its_own_packaging():
    wheel = pip_internals.bundled_pip()
    if wheel is None:
        pytest.skip("this Python was built without ensurepip")
    code = (
        "from glue_ray_magics.cluster.environment.pip_internals import parse_requirement as p;"
        "r = p('kit[a]>=1'); print(type(r).__module__, r.name)"
    )
    command = [sys.executable, "-S", "-c", code]
    said = subprocess.check_output(command, cwd=REPOSITORY, text=True)
    assert said == "pip._vendor.packaging.requirements kit\n"


@pytest.mark.parametrize(
    "python", [sys.executable, pytest.param(OLD_PYTHON, marks=pytest.mark.full)], ids=["own", "3.9"]
)
def test_on_a_real_interpreter_with_real_ray(machine, python):
    if not Path(python).exists():
        pytest.skip("needs .venvs/ray24, which `make setup-full` builds")
    machine.index.add("kit", "1.0", requires=["ray", "numpy"])
    code = """if True:
        import pathlib, subprocess, sys, threading
        from glue_ray_magics.cluster.environment import build_environment
        assert not {"packaging", "ray"} & set(sys.modules)
        built = build_environment(
            ["kit", "ray[data]"], layer=pathlib.Path("layer"), variables={}, report=len,
            cancelled=threading.Event(),
        )
        print(*[info.stem for info in built.site_paths[1].glob("*.dist-info")], flush=True)
        check = "import kit, importlib.util as u; print(u.find_spec('ray').origin)"
        subprocess.run([built.python, "-c", check], check=True)
    """
    variables = {**os.environ, **machine.variables, "PYTHONPATH": str(REPOSITORY)}
    if python == OLD_PYTHON:
        variables["PATH"] = os.defpath  # as in a Ray image: no uv
    added, ray = subprocess.check_output(
        [python, "-c", code], env=variables, text=True
    ).splitlines()
    assert added == "kit-1.0"
    assert Path(ray).is_relative_to(Path(python).parent.parent)
