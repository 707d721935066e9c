import sysconfig
from pathlib import Path

import pytest

from tests.cluster.environment.conftest import contents

pytestmark = pytest.mark.no_ray

SHELL = """
from IPython.core.interactiveshell import InteractiveShell
from glue_ray_magics.cluster.kernel import pip_magic
shell = InteractiveShell.instance()
pip_magic.register(shell, lambda change: print("after:", *change.requirements))
for cell in {cells!r}:
    print("ok" if shell.run_cell(cell).success else "failed", flush=True)
"""


def test_pip_installs_into_the_layer_alone(machine, either_installer):
    for version in ("1.0", "2.0"):
        files = {f"kit/only_in_{version[0]}.py": ""}
        machine.index.add("kit", version, requires=["wire"], script=True, files=files)
    machine.index.add("frames", "2.0")
    built, other = machine.build("kit==1.0"), machine.build("kit==1.0")
    before = contents(machine.base), contents(machine.cache)

    done = machine.run(built, "pip", "install", "-U", "kit", "frames>=2", "--user")

    assert done.stdout.endswith("Installed frames 2.0, kit 2.0.\n"), done.stderr
    assert machine.run(built, "kit").stdout.startswith("2.0 ")
    assert machine.version(built, "frames") == "2.0"
    assert machine.version(other, "kit") == "1.0"
    assert (contents(machine.base), contents(machine.cache)) == before

    assert machine.run(built, "pip", "install", "kit==1.0").returncode == 0
    assert [path.name for path in built.site_paths[0].glob("kit/only*")] == ["only_in_1.py"]


def test_pip_uninstalls_only_its_own(machine):
    machine.index.add("kit", "1.0", script=True)
    built = machine.build()
    machine.run(built, built.python, "-m", "pip", "install", "kit")
    refused = machine.run(built, "pip", "uninstall", "-y", "kit", "ray")
    assert (refused.returncode, machine.version(built, "kit")) == (1, "1.0")
    assert "ray cannot be uninstalled" in refused.stderr
    assert machine.run(built, "pip3", "uninstall", "-y", "kit").stdout == "Uninstalled kit 1.0.\n"
    assert "No module named 'kit'" in machine.run(built, built.python, "-c", "import kit").stderr
    assert not (built.python.parent / "kit").exists()


def test_reinstalling_leaves_ray_alone(machine, either_installer):
    for name, version in (("ray", "2.50.0"), ("ray", "2.60.0"), ("wire", "2.0")):
        machine.index.add(name, version)
    machine.index.add("kit", "1.0", requires=["ray"])
    built = machine.build()
    done = machine.run(built, "pip", "install", "-U", "--force-reinstall", "ray")
    assert done.stdout.endswith("Already installed: ray\n"), done.stderr
    done = machine.run(built, "pip", "install", "-U", "--force-reinstall", "kit")
    assert done.returncode == 0, done.stderr
    assert machine.says(built, "import ray; print(ray.__file__)").startswith(str(machine.base))


@pytest.mark.parametrize(
    "data",
    [
        b"# tools\r\nkit==1.0  # pinned\r\n\r\nray[ml]\r\n",
        "\ufeffkit==1.0\r\n".encode(),
        "kit==1.0\r\n".encode("utf-16"),
        b"--only-binary :all:\nkit==1.0\n",
    ],
)
def test_requirement_files(machine, data):
    machine.index.add("kit", "1.0")
    (machine.folder / "home" / "needs.txt").write_bytes(data)
    done = machine.run(machine.build(), "pip", "install", "-r", "~/needs.txt")
    assert done.stdout.endswith("Installed kit 1.0.\n"), done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name at least one package"),
        (["--target", "lib", "kit"], "unrecognized arguments: --target"),
        (["-r", "absent.txt"], "Cannot read absent.txt"),
        (["-e", "git+https://ada:long-password@example.test/x"], "A password in"),
    ],
)
def test_bad_arguments(machine, arguments, message):
    done = machine.run(machine.build(), "pip", "install", *arguments)
    assert done.returncode == 1
    assert message in done.stderr
    assert "long-password" not in done.stderr


def test_pip_lists_every_layer(machine, real_pip):
    machine.index.add("kit", "1.0")
    listed = machine.run(machine.build("kit"), "pip", "freeze").stdout.split()
    assert {"kit==1.0", "wire==2.0"} <= set(listed)


def test_a_bare_uv_keeps_to_the_layer_and_to_our_ray(machine):
    machine.index.add("ray", "2.60.0")
    machine.index.add("kit", "1.0")
    machine.variables["UV_DEFAULT_INDEX"] = machine.index.url
    built = machine.build()
    assert machine.run(built, "uv", "pip", "install", "kit").returncode == 0
    assert "ray==2.50.0" in machine.run(built, "uv", "pip", "install", "ray").stderr
    assert [info.stem for info in built.site_paths[0].glob("*.dist-info")] == ["kit-1.0"]


def test_the_magic(machine):
    machine.base_paths.append(Path(sysconfig.get_path("purelib")))
    machine.index.add("kit", "1.0", files={"kit.pth": "import os; os.environ['HOOKED'] = 'yes'\n"})
    machine.index.add("frames", "2.0")
    cells = [
        "import frames",
        f"%pip install -q kit>=1 -i {machine.index.url}  # for the report",
        "import kit, os; print(os.environ['HOOKED'])",
        "%pip install kit",
        "%pip install frames==2 > /dev/null 2>&1",
        "%pip install absent",
        "%pip install 'unclosed",
    ]
    lines = machine.says(machine.build(), SHELL.format(cells=cells)).splitlines()
    assert lines[:7] == [
        "ok",
        f"after: kit==1.0 --index-url={machine.index.url}",
        "ok",
        "yes",
        "ok",
        "Already installed: kit",
        "ok",
    ]
    assert lines[7].startswith("Already imported, so cells keep the earlier version: frames.")
    assert lines[8:10] == ["after: frames==2.0", "ok"]
    assert [line for line in lines[10:] if line in ("ok", "failed")] == ["failed", "failed"]
